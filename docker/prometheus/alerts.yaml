# After a change, run `promtool test rules alerts_test.yaml`.
groups:
  - name: feedline-servers
    rules:
      - alert: FeedlineDown
        expr: absent(up{job="feedline"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No Feedline server answers.

      - alert: FeedlineReplicaDown
        expr: up{job="feedline"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The replica at {{ $labels.instance }} cannot be scraped.

      # A container that stops leaves DNS, so it has no `up` at all, and only the count shows it.
      # Replicas that ran for under 10 minutes, as during an upgrade, are not missed.
      - record: feedline:replicas
        expr: count(up{job="feedline"})
      - alert: FeedlineReplicaMissing
        expr: max_over_time(min_over_time(feedline:replicas[10m])[6h:1m]) - feedline:replicas > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the replicas that ran in the last 6 hours are gone."

      - alert: FeedlineStoreDown
        expr: count(feedline_store_up == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store takes no writes from {{ $value }} of the replicas.

      - alert: FeedlineReplicaBusy
        expr: rate(process_cpu_seconds_total{job="feedline"}[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The replica at {{ $labels.instance }} is near the one core that serves readers.

  # Every replica reports every job, so each rule joins them with `max`.
  - name: feedline-jobs
    rules:
      - alert: FeedlineJobBroken
        expr: max by (job_name, state) (feedline_job_state{state=~"failed|unreadable"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The job {{ $labels.job_name }} is in the state {{ $labels.state }}.

      - alert: FeedlineChangeFailed
        expr: >
          max by (job_name) (feedline_job_changes{state="failed"})
          > min by (job_name) (min_over_time(feedline_job_changes{state="failed"}[10m]))
        labels: {severity: warning}
        annotations:
          summary: A change to the job {{ $labels.job_name }} has failed.

      - alert: FeedlineTrainingStalled
        expr: >
          max by (job_name) (changes(feedline_job_cursor[5m])) == 0
          and max by (job_name) (feedline_job_live_ranks) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The job {{ $labels.job_name }} has live ranks, but finishes no step.

      - alert: FeedlineRunLacksRanks
        expr: >
          max by (job_name) (feedline_job_live_ranks) > 0
          < max by (job_name) (feedline_job_world_size)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value }} of the ranks of the job {{ $labels.job_name }} are live.

      - alert: FeedlineRankWaits
        expr: max by (job_name) (rate(feedline_rank_waited_seconds_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A rank of the job {{ $labels.job_name }} waits for data
            {{ $value | humanizePercentage }} of the time.

      - alert: FeedlineSourceRepeating
        expr: max by (job_name, source) (feedline_source_epochs > 4 and feedline_source_share > 0)
        labels: {severity: warning}
        annotations:
          summary: The job {{ $labels.job_name }} has made over 4 passes over {{ $labels.source }}.

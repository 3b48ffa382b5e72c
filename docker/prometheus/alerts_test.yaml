# Run with `promtool test rules alerts_test.yaml`. Series have a value a minute, and come from
# two replicas, a and b. `1x5` is six ones, `0+60x5` rises by 60, and `stale` ends a series.
rule_files: [alerts.yaml]

tests:
  - name: A replica hangs, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="feedline", instance="a"}', values: 1x4 0x15}
      - {series: 'up{job="feedline", instance="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: FeedlineReplicaDown, exp_alerts: []}
      - eval_time: 7m
        alertname: FeedlineReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, job: feedline, instance: a}
            exp_annotations:
              summary: The replica at a cannot be scraped.
      - {eval_time: 7m, alertname: FeedlineDown, exp_alerts: []}
      - {eval_time: 9m, alertname: FeedlineReplicaMissing, exp_alerts: []}
      - eval_time: 12m
        alertname: FeedlineDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Feedline server answers.

  - name: A container stops and leaves DNS, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="feedline", instance="a"}', values: 1x14 stale}
      - {series: 'up{job="feedline", instance="b"}', values: 1x179 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: FeedlineReplicaMissing, exp_alerts: []}
      - eval_time: 18m
        alertname: FeedlineReplicaMissing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 1 of the replicas that ran in the last 6 hours are gone.
      - {eval_time: 18m, alertname: FeedlineReplicaDown, exp_alerts: []}
      - eval_time: 179m
        alertname: FeedlineReplicaMissing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 1 of the replicas that ran in the last 6 hours are gone.
      - {eval_time: 179m, alertname: FeedlineDown, exp_alerts: []}
      - eval_time: 182m
        alertname: FeedlineDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Feedline server answers.

  - name: A replica is replaced by one at a new address, with both there for a while
    interval: 1m
    input_series:
      - {series: 'up{job="feedline", instance="a"}', values: 1x17 stale}
      - {series: 'up{job="feedline", instance="b"}', values: 1x30}
      - {series: 'up{job="feedline", instance="c"}', values: _x15 1x15}
    alert_rule_test:
      - {eval_time: 22m, alertname: FeedlineReplicaMissing, exp_alerts: []}
      - {eval_time: 30m, alertname: FeedlineReplicaMissing, exp_alerts: []}

  - name: The store goes down
    interval: 1m
    input_series:
      - {series: 'feedline_store_up{instance="a"}', values: 1x4 0x5}
      - {series: 'feedline_store_up{instance="b"}', values: 1x4 0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: FeedlineStoreDown, exp_alerts: []}
      - eval_time: 7m
        alertname: FeedlineStoreDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The store takes no writes from 2 of the replicas.

  - name: One replica uses 90% of a core
    interval: 1m
    input_series:
      - {series: 'process_cpu_seconds_total{job="feedline", instance="a"}', values: 0+54x20}
      - {series: 'process_cpu_seconds_total{job="feedline", instance="b"}', values: 0+30x20}
    alert_rule_test:
      - {eval_time: 8m, alertname: FeedlineReplicaBusy, exp_alerts: []}
      - eval_time: 20m
        alertname: FeedlineReplicaBusy
        exp_alerts:
          - exp_labels: {severity: warning, job: feedline, instance: a}
            exp_annotations:
              summary: The replica at a is near the one core that serves readers.

  - name: A job fails, is mended, and becomes unreadable
    interval: 1m
    input_series:
      - series: feedline_job_state{job_name="j", state="ready", instance="a"}
        values: 1x4 0x4 1x4 0x4
      - series: feedline_job_state{job_name="j", state="ready", instance="b"}
        values: 1x4 0x4 1x4 0x4
      - series: feedline_job_state{job_name="j", state="failed", instance="a"}
        values: 0x4 1x4 0x9
      - series: feedline_job_state{job_name="j", state="failed", instance="b"}
        values: 0x4 1x4 0x9
      - series: feedline_job_state{job_name="j", state="unreadable", instance="a"}
        values: 0x14 1x4
      - series: feedline_job_state{job_name="j", state="unreadable", instance="b"}
        values: 0x14 1x4
    alert_rule_test:
      - {eval_time: 4m, alertname: FeedlineJobBroken, exp_alerts: []}
      - eval_time: 7m
        alertname: FeedlineJobBroken
        exp_alerts:
          - exp_labels: {severity: critical, job_name: j, state: failed}
            exp_annotations:
              summary: The job j is in the state failed.
      - {eval_time: 12m, alertname: FeedlineJobBroken, exp_alerts: []}
      - eval_time: 17m
        alertname: FeedlineJobBroken
        exp_alerts:
          - exp_labels: {severity: critical, job_name: j, state: unreadable}
            exp_annotations:
              summary: The job j is in the state unreadable.

  - name: A second change fails
    interval: 1m
    input_series:
      - series: feedline_job_changes{job_name="j", state="failed", instance="a"}
        values: 1x4 2x20
      - series: feedline_job_changes{job_name="j", state="failed", instance="b"}
        values: 1x4 2x20
    alert_rule_test:
      - {eval_time: 4m, alertname: FeedlineChangeFailed, exp_alerts: []}
      - eval_time: 6m
        alertname: FeedlineChangeFailed
        exp_alerts:
          - exp_labels: {severity: warning, job_name: j}
            exp_annotations:
              summary: A change to the job j has failed.
      - {eval_time: 20m, alertname: FeedlineChangeFailed, exp_alerts: []}

  - name: A run joins an idle job, trains, and stalls
    interval: 1m
    input_series:
      - {series: 'feedline_job_cursor{job_name="j", instance="a"}', values: 0x16 10+10x9 100x15}
      - {series: 'feedline_job_cursor{job_name="j", instance="b"}', values: 0x16 10+10x9 100x15}
      - {series: 'feedline_job_live_ranks{job_name="j", instance="a"}', values: 0x14 8x27}
      - {series: 'feedline_job_live_ranks{job_name="j", instance="b"}', values: 0x14 8x27}
    alert_rule_test:
      - {eval_time: 14m, alertname: FeedlineTrainingStalled, exp_alerts: []}
      - {eval_time: 16m, alertname: FeedlineTrainingStalled, exp_alerts: []}
      - {eval_time: 30m, alertname: FeedlineTrainingStalled, exp_alerts: []}
      - eval_time: 38m
        alertname: FeedlineTrainingStalled
        exp_alerts:
          - exp_labels: {severity: critical, job_name: j}
            exp_annotations:
              summary: The job j has live ranks, but finishes no step.

  - name: A run loses two ranks, and then ends
    interval: 1m
    input_series:
      - {series: 'feedline_job_live_ranks{job_name="j", instance="a"}', values: 8x4 6x4 0x4}
      - {series: 'feedline_job_live_ranks{job_name="j", instance="b"}', values: 8x4 6x4 0x4}
      - {series: 'feedline_job_world_size{job_name="j", instance="a"}', values: 8x14}
      - {series: 'feedline_job_world_size{job_name="j", instance="b"}', values: 8x14}
    alert_rule_test:
      - {eval_time: 4m, alertname: FeedlineRunLacksRanks, exp_alerts: []}
      - eval_time: 8m
        alertname: FeedlineRunLacksRanks
        exp_alerts:
          - exp_labels: {severity: warning, job_name: j}
            exp_annotations:
              summary: Only 6 of the ranks of the job j are live.
      - {eval_time: 14m, alertname: FeedlineRunLacksRanks, exp_alerts: []}

  - name: Two ranks begin to wait
    interval: 1m
    input_series:
      - series: feedline_rank_waited_seconds_total{job_name="j", rank="0", instance="a"}
        values: 0+1x14 20+6x15
      - series: feedline_rank_waited_seconds_total{job_name="j", rank="0", instance="b"}
        values: 0+1x14 20+6x15
      - series: feedline_rank_waited_seconds_total{job_name="j", rank="1", instance="a"}
        values: 0+1x14 29+15x15
      - series: feedline_rank_waited_seconds_total{job_name="j", rank="1", instance="b"}
        values: 0+1x14 29+15x15
    alert_rule_test:
      - {eval_time: 14m, alertname: FeedlineRankWaits, exp_alerts: []}
      - eval_time: 30m
        alertname: FeedlineRankWaits
        exp_alerts:
          - exp_labels: {severity: warning, job_name: j}
            exp_annotations:
              summary: A rank of the job j waits for data 25% of the time.

  - name: A source repeats until its weight is set to 0
    interval: 1m
    input_series:
      - series: feedline_source_epochs{job_name="j", source="web", instance="a"}
        values: 0+1x6 6x4
      - series: feedline_source_epochs{job_name="j", source="web", instance="b"}
        values: 0+1x6 6x4
      - series: feedline_source_share{job_name="j", source="web", instance="a"}
        values: 0.5x6 0x4
      - series: feedline_source_share{job_name="j", source="web", instance="b"}
        values: 0.5x6 0x4
    alert_rule_test:
      - {eval_time: 4m, alertname: FeedlineSourceRepeating, exp_alerts: []}
      - eval_time: 6m
        alertname: FeedlineSourceRepeating
        exp_alerts:
          - exp_labels: {severity: warning, job_name: j, source: web}
            exp_annotations:
              summary: The job j has made over 4 passes over web.
      - {eval_time: 9m, alertname: FeedlineSourceRepeating, exp_alerts: []}

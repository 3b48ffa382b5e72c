# A Dask cluster, on which the servers prepare data.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scheduler.yaml, workers.yaml]
configMapGenerator:
  - name: feedline
    behavior: merge
    literals: ["FEEDLINE_DASK=tcp://feedline-scheduler:8786"]

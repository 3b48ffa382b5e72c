# The servers. docs/kubernetes.md has an overlay to start from, and the Secret that they need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [servers.yaml, services.yaml, volume.yaml]
configMapGenerator:
  - name: feedline
    literals:
      - FEEDLINE_JOBS=/opt/sample/job.yaml
      - FEEDLINE_CACHE=/shared/cache
      - HF_HOME=/shared/huggingface

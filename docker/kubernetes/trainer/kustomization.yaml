# An example trainer, which reads the sample job.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [job.yaml]

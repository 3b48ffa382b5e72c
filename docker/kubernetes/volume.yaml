# The cache and the data. docs/scaling.md says what the file system must offer.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: feedline}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}

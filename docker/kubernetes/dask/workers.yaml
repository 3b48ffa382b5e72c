apiVersion: apps/v1
kind: Deployment
metadata: {name: feedline-worker}
spec:
  replicas: 4
  selector:
    matchLabels: {app: feedline-worker}
  template:
    metadata:
      labels: {app: feedline-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: feedline:0.2.0
          command: [dask, worker, "tcp://feedline-scheduler:8786"]
          # Dask's own limit would count the pages of mapped files.
          args: [--nthreads=1, --memory-limit=0, --no-dashboard]
          envFrom:
            - configMapRef: {name: feedline}
            - secretRef: {name: feedline-credentials, optional: true}
          resources:
            limits: {cpu: 4, memory: 8Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shared, mountPath: /data, subPath: data, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: feedline}
        - name: tmp
          emptyDir: {}

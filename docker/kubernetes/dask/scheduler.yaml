apiVersion: apps/v1
kind: Deployment
metadata: {name: feedline-scheduler}
spec:
  # Two at once would each get some of the workers.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: feedline-scheduler}
  template:
    metadata:
      labels: {app: feedline-scheduler}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: feedline:0.2.0
          command: [dask, scheduler, "--host=0.0.0.0", --no-dashboard]
          ports:
            - {name: dask, containerPort: 8786}
          resources:
            requests: {cpu: 1, memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata: {name: feedline-scheduler}
spec:
  selector: {app: feedline-scheduler}
  ports:
    - {name: dask, port: 8786}
---
# Whoever reaches the scheduler or a worker can run code on the workers and on the servers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: feedline-dask}
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [feedline-scheduler, feedline-worker]}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [feedline, feedline-scheduler, feedline-worker]}

apiVersion: apps/v1
kind: Deployment
metadata: {name: feedline}
spec:
  replicas: 3
  selector:
    matchLabels: {app: feedline}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # DNS answers are kept for up to 30 s. A faster rollout could leave one with no live address.
  minReadySeconds: 30
  template:
    metadata:
      labels: {app: feedline}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Or each start would go through every file of the cache.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: feedline}
      containers:
        - name: server
          image: feedline:0.2.0
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: http, containerPort: 7471}
          envFrom:
            - configMapRef: {name: feedline}
            - secretRef: {name: feedline-credentials, optional: true}
          env:
            - {name: FEEDLINE_TOKEN_FILE, value: /etc/feedline/token}
            - {name: FEEDLINE_READER_TOKEN_FILE, value: /etc/feedline/reader_token}
            - {name: FEEDLINE_STORE_FILE, value: /etc/feedline/store}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          # Never /readyz: a restart does not bring Redis back.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Requests keep coming until every node has heard that the pod is going.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 1, memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/feedline, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: shared, mountPath: /data, subPath: data, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: feedline, defaultMode: 0440}
        - name: shared
          persistentVolumeClaim: {claimName: feedline}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: feedline}
spec:
  maxUnavailable: 1
  # Or no node could be drained while Redis is down.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: feedline}

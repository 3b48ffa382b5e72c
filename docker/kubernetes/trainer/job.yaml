apiVersion: batch/v1
kind: Job
metadata: {name: feedline-trainer}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: feedline-trainer:0.2.0
          command: [python, /opt/train_ddp.py, --steps=20000]
          args: ["--address=feedline:7470", --job=sample, --checkpoint=/checkpoints/tiny.pt]
          env:
            - {name: FEEDLINE_READER_TOKEN_FILE, value: /etc/feedline/reader_token}
          resources:
            requests: {cpu: 1, memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/feedline, readOnly: true}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret:
            secretName: feedline
            defaultMode: 0440
            # A trainer gets neither the token that changes jobs nor Redis's password.
            items: [{key: reader_token, path: reader_token}]
        - name: checkpoints
          persistentVolumeClaim: {claimName: feedline-checkpoints}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: feedline-checkpoints}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}

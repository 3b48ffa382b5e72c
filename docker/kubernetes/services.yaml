# For loaders: a name with the address of every replica, among which they choose by themselves.
apiVersion: v1
kind: Service
metadata: {name: feedline}
spec:
  clusterIP: None
  # Without Redis no replica is ready, and the name would be gone until DNS forgot that it was.
  publishNotReadyAddresses: true
  selector: {app: feedline}
  ports:
    - {name: grpc, port: 7470}
    - {name: http, port: 7471}
---
# For REST and the dashboard: one address, which leads to a replica that is ready.
apiVersion: v1
kind: Service
metadata: {name: feedline-http}
spec:
  selector: {app: feedline}
  ports:
    - {name: http, port: 7471}

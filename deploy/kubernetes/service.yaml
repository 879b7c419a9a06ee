# It balances connections, and a gRPC client keeps one for all its calls.
apiVersion: v1
kind: Service
metadata:
  name: treadle
spec:
  ports:
    - name: grpc
      port: 60051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    - name: http
      port: 5006
      targetPort: http
      appProtocol: http
---
# Its name resolves to every ready pod, for clients that balance their own calls.
apiVersion: v1
kind: Service
metadata:
  name: treadle-replicas
spec:
  clusterIP: None
  ports:
    - name: grpc
      port: 60051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c

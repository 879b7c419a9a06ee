apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: treadle
spec:
  maxUnavailable: 1
  # No pod is ready while the database is away, which must not hold up the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: treadle

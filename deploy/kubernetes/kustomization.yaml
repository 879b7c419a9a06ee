# docs/containers.md says what to make first: the image, the database and the Secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
labels:
  - pairs:
      app.kubernetes.io/name: treadle
    includeSelectors: true
configMapGenerator:
  # Its name stays the same, so an edit reaches the running pods, which reload.
  - name: treadle-agents
    files:
      - agents/default.yaml
    options:
      disableNameSuffixHash: true
  # Its name follows its content, so an edit replaces the pods. Most settings need that.
  - name: treadle-settings
    files:
      - treadle.yaml

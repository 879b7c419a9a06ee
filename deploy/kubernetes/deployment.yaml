apiVersion: apps/v1
kind: Deployment
metadata:
  name: treadle
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    spec:
      automountServiceAccountToken: false
      # Or the Service would set TREADLE_PORT to a tcp:// URL, and the server would not start.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: treadle
      containers:
        - name: treadle
          image: treadle:0.1.0
          command: [treadle, serve]
          ports:
            - name: grpc
              containerPort: 60051
            - name: http
              containerPort: 5006
          envFrom:
            - secretRef:
                name: treadle-models # such as ANTHROPIC_API_KEY
          env:
            - name: TREADLE_HOST
              value: 0.0.0.0
            - name: TREADLE_PORT
              value: "60051"
            - name: TREADLE_HTTP_PORT
              value: "5006"
            - name: TREADLE_DIR
              value: /project
            - name: TREADLE_DATA
              value: /data
            - name: TREADLE_CONFIG
              value: /settings/treadle.yaml
            - name: TREADLE_DB_KEY_FILE
              value: /secrets/db.key
            - name: TREADLE_DATABASE
              valueFrom:
                secretKeyRef:
                  name: treadle
                  key: database-url
            - name: TREADLE_STORAGE_VALKEY_URL
              valueFrom:
                secretKeyRef:
                  name: treadle
                  key: valkey-url
                  optional: true
          # The ports open once the database is migrated and the agents are loaded.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 3
            timeoutSeconds: 2
            failureThreshold: 2
          # It does not ask the database, as a restart would not bring that back.
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM makes it refuse new turns, so first let the Service stop sending them.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: 500m
              memory: 512Mi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: agents # with no subPath, which would never see an edit
              mountPath: /project/agents
              readOnly: true
            - name: settings
              mountPath: /settings
              readOnly: true
            - name: key
              mountPath: /secrets
              readOnly: true
            - name: data
              mountPath: /data
            - name: cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: agents
          configMap:
            name: treadle-agents
        - name: settings
          configMap:
            name: treadle-settings
        - name: key
          secret:
            secretName: treadle
            defaultMode: 288 # 0440
            items:
              - key: db-key
                path: db.key
        - name: data
          emptyDir:
            sizeLimit: 1Gi
        - name: cache
          emptyDir:
            sizeLimit: 5Gi
        - name: tmp # in memory, as a workspace lies here unencrypted while code runs
          emptyDir:
            medium: Memory
            sizeLimit: 512Mi

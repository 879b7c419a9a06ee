server:
  drain_seconds: 25 # terminationGracePeriodSeconds must outlast this and the preStop pause
logging:
  format: json

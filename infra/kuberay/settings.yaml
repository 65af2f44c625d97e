# What the job and the service share. Give the service account its rights on S3 in your cloud's way.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: corpuscle
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: corpuscle
data:
  CORPUSCLE_CORPUS: s3://firm/corpus
  # PREFECT_API_URL: http://prefect-server:4200/api

# Replicas behind one service. The image is the Dockerfile's, pushed to a registry of yours.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: moe
spec:
  serviceName: moe
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: moe}
  template:
    metadata:
      labels: {app: moe}
    spec:
      containers:
        - name: moe
          image: moe-infinity-triton
          args:
            - --model=ibm-granite/granite-3.1-1b-a400m-instruct
            - --memory-limit=1536MiB
            - --openai-port=9000
          resources:
            limits: {cpu: "2", memory: 2560Mi} # the engine, and Triton's other processes
          startupProbe: # the first start downloads the model and packs it
            httpGet: {path: /health, port: 9000}
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: 9000}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: # speed follows this disk's, so choose a class on local NVMe
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: moe
spec:
  selector: {app: moe}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
    - {name: openai, port: 9000}

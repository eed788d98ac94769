# Two servers behind one address. First make the key:
#   kubectl create secret generic maxtext-vllm --from-literal=api-key="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: maxtext-vllm
spec:
  serviceName: maxtext-vllm
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: maxtext-vllm}
  template:
    metadata:
      labels: {app: maxtext-vllm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # A service named vllm would set VLLM_PORT.
      terminationGracePeriodSeconds: 80  # The pause below, the drain, and time to exit.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: maxtext-vllm:cpu  # Your own build of the Dockerfile.
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --max-model-len=2048
            - --kv-cache-memory-bytes=1G
            - --kv-offloading-size=2
            - --shutdown-timeout=60
          env:
            - name: VLLM_API_KEY  # With a key, the server listens on every interface.
              valueFrom:
                secretKeyRef: {name: maxtext-vllm, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:  # Add nvidia.com/gpu or google.com/tpu for those images.
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          startupProbe:  # The first start downloads and compiles.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:  # The service stops sending requests before the server stops taking them.
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: maxtext-vllm
spec:
  selector: {app: maxtext-vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}

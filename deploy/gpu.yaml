# Two nodes with a GPU each, for the head in kubernetes.yaml. Build the Dockerfile's target `gpu`, put
# that image's name below, and apply this file after that one.
#
# Give a pod all the GPUs of its machine, since CUDA IPC does not leave a pod. For RDMA, add your device
# plug-in's resource to the limits, and set STAYPUT_NET_DEVICES to the network that you trust.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stayput-gpu-node
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: stayput, app.kubernetes.io/component: gpu-node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stayput, app.kubernetes.io/component: gpu-node}
    spec:
      automountServiceAccountToken: false
      # RDMA locks the memory that it moves. A pod cannot raise that limit, and only root is given the
      # capability that lifts it.
      securityContext: {runAsUser: 0}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: stayput
          image: stayput:0.2.0-gpu
          command: [stayput]
          args: [start, --address, "stayput-head:7463", --block]
          env:
            - {name: STAYPUT_SECRET_FILE, value: /etc/stayput/secret}
            - {name: STAYPUT_STATE_DIR, value: /var/lib/stayput}
            - name: STAYPUT_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: STAYPUT_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # Kubernetes rounds this up to whole CPUs.
            - name: STAYPUT_CPUS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
            - name: STAYPUT_MEMORY_BYTES
              valueFrom: {resourceFieldRef: {resource: limits.memory}}
          resources:
            limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          volumeMounts:
            - {name: secret, mountPath: /etc/stayput, readOnly: true}
            - {name: state, mountPath: /var/lib/stayput}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL needs more than a pod's 64 MB. What it uses counts against the memory limit.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: secret
          secret: {secretName: stayput, defaultMode: 0440}
        - name: state
          emptyDir: {}

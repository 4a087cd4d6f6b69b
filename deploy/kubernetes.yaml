# A head and three nodes. Build deploy/Dockerfile, push the image, put its name below, and then:
#
#   kubectl create secret generic stayput --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply --filename deploy/kubernetes.yaml
#
# A pod of the same namespace that has the secret reaches the cluster at stayput-head:7463. Pods
# also reach each other directly, over UDP and TCP, on any port unless STAYPUT_PORTS gives a range.
apiVersion: v1
kind: Service
metadata:
  name: stayput-head
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: stayput, app.kubernetes.io/component: head}
  ports:
    - {name: head, port: 7463, protocol: TCP}
    - {name: probe, port: 7463, protocol: UDP}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stayput-head
spec:
  serviceName: stayput-head
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: stayput, app.kubernetes.io/component: head}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stayput, app.kubernetes.io/component: head}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: stayput
          image: stayput:0.2.0
          command: [stayput]
          args: [start, --head, --block]
          ports:
            - {name: head, containerPort: 7463, protocol: TCP}
            - {name: probe, containerPort: 7463, protocol: UDP}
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
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/stayput, readOnly: true}
            - {name: state, mountPath: /var/lib/stayput}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL needs more than a pod's 64 MB. What it uses counts against the memory limit.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: secret
          secret: {secretName: stayput, defaultMode: 0440}
  # The head's store, and the binaries of its jobs.
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 10Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stayput-node
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: stayput, app.kubernetes.io/component: node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stayput, app.kubernetes.io/component: node}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: stayput
          image: stayput:0.2.0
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
            limits: {cpu: "4", memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/stayput, readOnly: true}
            - {name: state, mountPath: /var/lib/stayput}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL needs more than a pod's 64 MB. What it uses counts against the memory limit.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: secret
          secret: {secretName: stayput, defaultMode: 0440}
        - name: state
          emptyDir: {}

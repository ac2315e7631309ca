# Mixtral-8x7B as two shards of two replicas behind HAProxy, at http://moed:8000. The model is on a
# volume that you provide, claimed as moed-model. kustomization.yaml adds the Secret and ConfigMap.
#
# The volume may hold the model's own files, or a whole Hugging Face cache. For a cache, change
# /model in each shard's args to /model/models--OWNER--NAME/snapshots/COMMIT. Do not mount just the
# model's folder with subPath: its files are links that lead out of it, to the cache's blobs/.
#
# For another model than Mixtral, `moed inspect MODEL --nodes N` gives each shard's layers and
# memory, and with --haproxy it writes haproxy.cfg. To add a shard, copy moed-1's Deployment,
# Service and PodDisruptionBudget.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: moed-0}
    spec:
      replicas: 2
      # An update stops a replica before it starts the new one, so it needs no spare machine.
      strategy: &one-by-one
        rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
      selector: {matchLabels: &shard-0 {app: moed, shard: "0"}}
      template:
        metadata: {labels: *shard-0}
        spec: &shard-pod
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 30
          topologySpreadConstraints:
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector: {matchLabels: {app: moed}}
              matchLabelKeys: [shard]
          volumes:
            - {name: model, persistentVolumeClaim: {claimName: moed-model, readOnly: true}}
          containers:
            - &shard
              name: moed
              image: moed
              args: [serve, /model, --layers, 0-15]
              env:
                - {name: MOED_LOG_FORMAT, value: json}
                - {name: MOED_API_KEY, valueFrom: {secretKeyRef: {name: moed-key, key: api-key}}}
              ports: [{name: http, containerPort: 8080}]
              volumeMounts: [{name: model, mountPath: /model, readOnly: true}]
              # Kubernetes also reserves these amounts. moed takes its thread count from cpu.
              resources: {limits: {cpu: "16", memory: 48Gi}}
              # The port opens before the weights load, so a long load needs no startup probe.
              livenessProbe: &alive {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
              readinessProbe:
                {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5, periodSeconds: 2}
              # Delays SIGTERM until the proxies have seen this pod leave the DNS.
              lifecycle: {preStop: {exec: {command: [sleep, "15"]}}}
              securityContext: &confined
                runAsNonRoot: true
                runAsUser: 65534
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
  - apiVersion: v1
    kind: Service
    metadata: {name: moed-0}
    spec: {clusterIP: None, selector: *shard-0, ports: [{name: http, port: 8080}]}
  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: moed-0}
    spec: {minAvailable: 1, selector: {matchLabels: *shard-0}}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: moed-1}
    spec:
      replicas: 2
      strategy: *one-by-one
      selector: {matchLabels: &shard-1 {app: moed, shard: "1"}}
      template:
        metadata: {labels: *shard-1}
        spec:
          <<: *shard-pod
          containers:
            - <<: *shard
              args: [serve, /model, --layers, 16-31]
  - apiVersion: v1
    kind: Service
    metadata: {name: moed-1}
    spec: {clusterIP: None, selector: *shard-1, ports: [{name: http, port: 8080}]}
  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: moed-1}
    spec: {minAvailable: 1, selector: {matchLabels: *shard-1}}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: moed-proxy}
    spec:
      replicas: 2
      selector: {matchLabels: &proxy {app: moed-proxy}}
      template:
        metadata: {labels: *proxy}
        spec:
          automountServiceAccountToken: false
          volumes: [{name: config, configMap: {name: moed-proxy}}]
          containers:
            - name: haproxy
              image: haproxy:3.0
              env:
                - {name: MOED_PROXY_BIND, value: ":8000"}
                - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
                - {name: MOED_DOMAIN, value: .$(NAMESPACE).svc.cluster.local}
              ports: [{name: http, containerPort: 8000}]
              volumeMounts: [{name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}]
              resources: {requests: {cpu: "1"}, limits: {memory: 2Gi}}
              # Both ask /healthz. /readyz fails while any shard is down, and would take the proxy
              # away from the shards that still work.
              livenessProbe: *alive
              readinessProbe: *alive
              lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
              securityContext: *confined
  - apiVersion: v1
    kind: Service
    metadata: {name: moed}
    spec: {selector: *proxy, ports: [{name: http, port: 8000}]}
  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: moed-proxy}
    spec: {minAvailable: 1, selector: {matchLabels: *proxy}}

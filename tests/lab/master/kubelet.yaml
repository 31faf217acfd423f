apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: @STATIC_POD_PATH@
# A kubelet that has just started often reports NotReady, until its next update.
nodeStatusUpdateFrequency: 2s
nodeStatusReportFrequency: 5m
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
authentication: {x509: {clientCAFile: @CLIENT_CA@}}

groups:
  - name: hsgdet
    rules:
      - alert: HsgdetDown
        expr: absent(hsgdet_store_up)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No API process answers scrapes.}
      - alert: HsgdetInstanceDown
        expr: up{job="hsgdet"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: This API process does not answer scrapes.}
      - alert: HsgdetStoreDown
        expr: hsgdet_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The database or Redis does not answer, so nothing is learned."}
      - alert: HsgdetWorkerSilent
        expr: min(hsgdet_worker_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The worker has stopped or cannot learn; see worker.error in /stats, or run hsgdet doctor."}
      - alert: HsgdetBufferFilling
        expr: max(hsgdet_cap_used{cap=~"pending|buffer_bytes"} / hsgdet_cap_limit) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The worker is falling behind; give it cores of its own.}
      - alert: HsgdetGroupsDropped
        expr: max(increase(hsgdet_cap_dropped_total{cap="classes_a_day"}[1h])) > 0
        labels: {severity: info}
        annotations: {summary: HSGDET_MAX_CLASSES_A_DAY has kept a cluster from becoming a class.}
      - alert: HsgdetRefusingRequests
        expr: sum(rate(hsgdet_requests_refused_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The queue is full; add an API process or send fewer at once.}
      # By method and route, so that successful probes and polls do not dilute the ratio.
      - alert: HsgdetServerErrors
        expr: >-
          sum by (method, route) (rate(hsgdet_request_seconds_count{status="5xx"}[5m]))
          / sum by (method, route) (rate(hsgdet_request_seconds_count[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 2% of the requests to this route fail.}

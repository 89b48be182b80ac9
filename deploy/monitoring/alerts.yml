# The limits on latency suit a GPU. On a CPU, one photo can take longer than that.
groups:
  - name: trifocal
    rules:
      - alert: TrifocalDown
        expr: up{job="trifocal"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: The server has stopped, or is still loading its model. Its log's last line says which.

      - alert: TrifocalShardDown
        expr: trifocal_shard_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no working shard"
          description: Requests wait until every rank is back. The log says what ended the last ones.

      - alert: TrifocalShardRestarted
        expr: increase(trifocal_shard_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost its shards in the last 15 minutes"
          description: A rank died or hung, and the requests in flight were replayed. The log has the cause.

      # Bad requests and clients that leave are no fault of the server's, and overload has an alert of its own.
      - alert: TrifocalErrors
        expr: |
          sum without (err) (rate(tgi_request_failure{err=~"generation|incomplete"}[5m]))
            / rate(tgi_request_count[5m]) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests"
          description: Traces with the attribute error.type have the messages.

      - alert: TrifocalSlowFirstToken
        expr: histogram_quantile(0.95, rate(trifocal_time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over {{ $value | humanizeDuration }} for a token on {{ $labels.instance }}"
          description: If the time goes to the queue, add a replica. If it goes to vision, lower --max-pixels.

      - alert: TrifocalStalls
        expr: histogram_quantile(0.99, rate(trifocal_inter_token_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One token in 100 comes after a gap of over {{ $value | humanizeDuration }} on {{ $labels.instance }}"
          description: Look for preemptions and restarts, and check --max-stall-ms.

      - alert: TrifocalQueueing
        expr: avg_over_time(tgi_queue_size[5m]) > 16
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.0f" }} requests are waiting on {{ $labels.instance }}'
          description: Requests come faster than they end. Add a replica, or enlarge the KV cache if it is full.

      - alert: TrifocalOverloaded
        expr: |
          sum without (err) (rate(tgi_request_failure{err="overloaded"}[5m]))
            / rate(tgi_request_count[5m]) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of its requests"
          description: It is at --max-concurrent-requests. Add a replica, or raise that if the queue is short.

      - alert: TrifocalCacheFull
        expr: |
          avg_over_time(trifocal_kv_cache_used_pages[5m]) / trifocal_kv_cache_pages > 0.9
            and rate(trifocal_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.instance }} is {{ $value | humanizePercentage }} full, with preemptions"
          description: Work is being done twice. Raise --max-batch-total-tokens, or lower --max-batch-rows.

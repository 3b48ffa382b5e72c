global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: feedline # The alerts go by this name.
    # The name has an address for each replica, and each is scraped.
    dns_sd_configs:
      - {names: [servers], type: A, port: 7471, refresh_interval: 10s}
    scheme: https
    tls_config: {ca_file: /run/secrets/ca.crt, server_name: servers}
    authorization: {credentials_file: /run/secrets/reader_token}

# Torpor's hosts. Each node needs Torpor installed (`torpor setup`), and the raw_exec driver.
#
#   nomad var put nomad/jobs/torpor TORPOR_DATABASE_URL=... TORPOR_OPERATOR_KEY=... \
#       TORPOR_ARCHIVE_URL=s3://... AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=... AWS_REGION=...
#   nomad job run -var hosts=3 torpor.nomad.hcl
#
# Every item of that variable becomes an environment variable, so any other setting goes there too.

variable "hosts" {
  type    = number
  default = 3
}

variable "command" {
  type    = list(string)
  default = ["/usr/local/bin/torpor", "serve"]
}

variable "homes" {
  description = "Outside the allocation's folder, so that checkpoints and volumes outlive an update."
  default     = "/var/lib/torpor"
}

variable "one_per_node" {
  type    = bool
  default = true
}

variable "port" {
  description = "0 lets Nomad choose."
  type        = number
  default     = 8420
}

variable "memory_mb" {
  description = "For the daemon and all of its guests: most of the node."
  type        = number
  default     = 8192
}

locals {
  name = var.one_per_node ? "$${node.unique.name}" : "host-$${NOMAD_ALLOC_INDEX}"
}

job "torpor" {
  type = "service"

  constraint {
    operator = "distinct_hosts"
    value    = var.one_per_node
  }

  # One at a time, so that a host that drains always has others to drain to.
  update {
    max_parallel      = 1
    min_healthy_time  = "5s"
    healthy_deadline  = "8m"
    progress_deadline = "15m"
  }

  migrate {
    max_parallel = 1
  }

  group "host" {
    count = var.hosts

    network {
      port "api" {
        static = var.port
      }
      port "link" {}
    }

    service {
      name     = "torpor"
      port     = "api"
      provider = "nomad"

      # Not /health, which fails with the database: restarting hosts would only make an outage worse.
      check {
        type     = "tcp"
        interval = "5s"
        timeout  = "3s"
      }
    }

    # Sooner than the lease ends, so that the daemon keeps its sandboxes.
    restart {
      delay    = "1s"
      attempts = 10
      interval = "1m"
      mode     = "delay"
    }

    task "daemon" {
      driver = "raw_exec"

      # The node's max_kill_timeout, 30 s by default, must allow this too.
      kill_signal  = "SIGTERM"
      kill_timeout = "6m"

      config {
        command = var.command[0]
        args    = slice(var.command, 1, length(var.command))
      }

      env {
        TORPOR_HOST_NAME    = local.name
        TORPOR_HOME         = "${var.homes}/${local.name}"
        TORPOR_LISTEN       = "${NOMAD_ADDR_api}"
        TORPOR_LINK_ADDRESS = "${NOMAD_ADDR_link}"
      }

      # A change of settings takes effect at the next update, which goes host by host.
      template {
        destination = "secrets/settings.env"
        env         = true
        change_mode = "noop"
        data        = <<-END
          {{ with nomadVar "nomad/jobs/torpor" }}{{ range .Tuples }}
          {{ .K }}={{ .V | toJSON }}
          {{ end }}{{ end }}
        END
      }

      resources {
        cpu    = 500
        memory = var.memory_mb
      }
    }
  }
}

"""The "sandbox" configuration of each back end."""

import functools
import os
import subprocess

import pytest

from tests.support import cluster
from tests.support.server import BASE_IMAGE

BACKENDS = os.environ.get("REPRISE_BACKENDS", "bubblewrap,docker").split(",")


def docker(*arguments, **options):
    options = {"text": True, "stderr": subprocess.PIPE, "timeout": 300} | options
    return subprocess.check_output(["docker", *arguments], **options).strip()


@functools.cache
def docker_settings():
    """The configuration, or a string that says why there can be none."""
    try:
        host = docker("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
        docker("image", "inspect", BASE_IMAGE)
    except FileNotFoundError:
        return "Docker is not installed"
    except subprocess.CalledProcessError as error:
        return f"needs a Docker engine and scripts/base-image: {error.stderr.strip()}"
    return {"backend": "docker", "socket": host.removeprefix("unix://"), "base_image": BASE_IMAGE}


def sandbox_config(name):
    if name == "kubernetes":
        return cluster.shared_settings()
    if name != "docker":
        return {"backend": name}
    settings = docker_settings()
    if isinstance(settings, str):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(settings)
    # Each spare costs a container's start, and most tests would never use it.
    return settings | {"warm_workers": 0, "oci_runtime": os.environ.get("REPRISE_OCI_RUNTIME")}

"""Manifests for Pods that ask for our devices."""

from image import IMAGE

GPU_CLASS = "gpu.yarn-operator.dev"
# It takes as long to stop as /tmp/linger exists.
SERVE = (
    "trap 'while [ -e /tmp/linger ]; do sleep 0.1; done; exit 0' TERM; touch /tmp/up; while sleep 0.1; do true; done"
)


def claim_spec(count=1, device_class=GPU_CLASS, **more):
    return {
        "devices": {"requests": [{"name": "it", "exactly": {"deviceClassName": device_class, "count": count, **more}}]}
    }


def container(name="main", claims=("it",), script=SERVE, **requests):
    resources = {"claims": [{"name": each} for each in claims], "requests": requests}
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "resources": resources,
    }


def labels(**ours):
    return {f"yarn-operator.dev/{key}": value for key, value in ours.items()}

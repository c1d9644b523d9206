"""planner/ and csrc/ lie beside the package in a checkout, and inside it once installed."""

from setuptools import find_packages, setup

MAPPED = {"specialized_decode.planner": "planner", "specialized_decode.csrc": "csrc"}

setup(
    packages=[*find_packages(include=["specialized_decode*"], exclude=list(MAPPED)), *MAPPED],
    package_dir=MAPPED,
    package_data={
        "specialized_decode": ["py.typed", "dump/page.css"],
        "specialized_decode.csrc": ["*/*.cu", "*/*.cuh"],
        "specialized_decode.planner": ["plans/*/*.json"],
    },
)

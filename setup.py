"""Ships csrc/ as source: it is tied to the installed torch, which pip's build isolation hides."""

from setuptools import find_packages, setup

SOURCES = ["fusedopt.csrc.host", "fusedopt.csrc.optimizer"]

setup(
    packages=[*find_packages(include=["fusedopt*"]), *SOURCES],
    package_dir={"fusedopt.csrc": "csrc"},
    package_data={"fusedopt": ["py.typed"]} | {name: ["*"] for name in SOURCES},
)

"""Ships csrc/ as source: it is tied to the installed torch, which pip's build isolation hides."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["fusedopt*"]), "fusedopt.csrc"],
    package_dir={"fusedopt.csrc": "csrc"},
    package_data={
        "fusedopt": ["py.typed"],
        "fusedopt.csrc": ["host/*", "optimizer/*"],
    },
)

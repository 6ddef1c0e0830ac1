"""The optional packages, and what to say when one is missing."""

from importlib.util import find_spec

INSTALL_NAMES = {
    "hydra": "hydra-core",
    "hydra_plugins": "hydra-submitit-launcher",
    "sklearn": "scikit-learn",
    "PIL": "pillow",
}


def require(purpose: str, *modules: str) -> None:
    """Without importing them, which can take seconds."""
    if missing := [INSTALL_NAMES.get(name, name) for name in modules if find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"{purpose} needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}"
        )

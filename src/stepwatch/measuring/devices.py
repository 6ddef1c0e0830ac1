"""Which devices a measurement has to wait for, and how."""

from collections.abc import Sequence

import torch

from stepwatch._torch.generators import LAZY_BACKENDS

Device = str | int | torch.device | None


def checked_device(device: str | int | torch.device) -> torch.device:
    """The device with its index filled in, or an error if this machine lacks it."""
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"{device!r} is not a device. Pass one such as 'cpu', 'cuda', 'cuda:1' or 'mps', "
            "or leave device out to wait for whichever is in use."
        ) from None
    if parsed.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, parsed.type, None)
    if backend is None or not hasattr(backend, "synchronize"):
        raise ValueError(
            f"stepwatch does not know how to wait for a {parsed.type!r} device. "
            "Leave device out, and pass synchronize= a function that waits for its queued work."
        )
    count = backend.device_count() if backend.is_available() else 0
    if (parsed.index or 0) >= count:
        raise ValueError(
            f"Device '{parsed}' is not available: torch {torch.__version__} sees {count} "
            f"{parsed.type} device(s) here. Pass device='cpu', or leave device out to wait for "
            "whichever is in use."
        )
    if parsed.index is None and parsed.type != "mps":
        return torch.device(parsed.type, backend.current_device())
    return parsed


def accelerators_in_use(named: torch.device | None = None) -> list[torch.device]:
    """The `named` device if given, or else each accelerator in use. It initialises none."""
    if named:
        return [named]
    found = []
    for name in LAZY_BACKENDS:
        backend = getattr(torch, name)
        if backend.is_initialized():
            # Waiting for an untouched GPU would create a context on it, and take its memory.
            used = [i for i in range(backend.device_count()) if backend.memory_reserved(i)]
            found += [torch.device(name, i) for i in used or [backend.current_device()]]
    if torch.backends.mps.is_available():
        found.append(torch.device("mps"))
    return found


def wait_for(devices: Sequence[torch.device]) -> None:
    """Return once every stream of each device is idle."""
    for device in devices:
        if device.type == "mps":
            torch.mps.synchronize()  # takes no device
        elif device.type != "cpu":
            getattr(torch, device.type).synchronize(device)

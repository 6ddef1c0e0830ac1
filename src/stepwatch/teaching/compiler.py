"""Whether Triton, which generates `torch.compile`'s kernels on a GPU, works on this one."""

import torch

# PyTorch's own limit: on an older card, Inductor raises GPUTooOldForTriton.
OLDEST_CAPABILITY = (7, 0)


def why_no_triton() -> str | None:
    """Return what keeps Triton from working on this machine's GPU, or None if it works."""
    # Triton's driver starts on a card that is too old, so ask the card first.
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) < OLDEST_CAPABILITY and not torch.version.hip:
        return (
            "This GPU is too old for Triton, which torch.compile uses. Its compute capability is "
            f"{major}.{minor}, and Triton needs at least a V100's 7.0. To run the compiler on "
            "the CPU instead, set CUDA_VISIBLE_DEVICES=-1."
        )
    # Triton comes with torch, but builds its driver on first use, which takes a C compiler.
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception:
        return "Triton does not work here. It needs Linux and a C compiler."
    return None

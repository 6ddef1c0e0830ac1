"""python -m stepwatch.teaching.cluster [experiment=NAME] [cluster=slurm] [SETTING=A,B ...]"""

import os
import sys
from pathlib import Path

from stepwatch._core.packages import require
from stepwatch.teaching.contents import DATA, SWEEPS


def main() -> None:
    try:
        require("The sweep", *SWEEPS, *DATA, "msgspec")
    except ModuleNotFoundError as error:
        sys.exit(str(error))
    import hydra

    from stepwatch.teaching.cluster import job

    os.environ[job.GPUS_VARIABLE] = os.environ.get("CUDA_VISIBLE_DEVICES", job.ALL_GPUS)
    with_config = hydra.main(str(Path(__file__).with_name("conf")), "config", version_base="1.3")
    with_config(lambda config: job.run(config))()


if __name__ == "__main__":
    main()

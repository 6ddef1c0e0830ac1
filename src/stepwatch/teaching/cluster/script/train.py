import json
import time
from pathlib import Path
from typing import Any

import hydra


def train(config: Any) -> Any:
    # Imported here, so that the launcher does not wait for PyTorch.
    from model import Classifier, Speed, fit, photos

    dataset, _ = photos.on_disk()
    speed, batches = Speed(config.warm_up), config.warm_up + config.steps
    options = {"max_epochs": 1, "limit_train_batches": batches}
    fit(Classifier(config.no_op), dataset, config, callbacks=[speed], **options)
    return speed.samples_per_second


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config: Any) -> None:
    result = dict(config, started=time.time())
    try:
        result["samples_per_second"] = train(config)
    except Exception as error:
        result["error"] = repr(error)
    Path("result.json").write_text(json.dumps(result | {"ended": time.time()}))


if __name__ == "__main__":
    main()

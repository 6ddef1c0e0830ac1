import pytest

from stepwatch._core.call_stack import Line
from stepwatch._core.masking import masked_code, masked_command, masked_traceback

KEY = "madeup0123456789madeup"


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        (f'post(url, "Bearer {KEY}")', 'post(url, "…")'),
        (f"post(rb'it\\'s {KEY}', f'{{a}}{KEY}')", "post(rb'…', f'…')"),
        (f"work()  # {KEY}", "work()"),
        (f'text = """\n{KEY}\n"""; work()', 'text = """…\n\n"""; work()'),
        (f'cut = "{KEY}\nwork()', 'cut = "…"\nwork()'),
        ('login(password="hunter")', 'login(password="…")'),
        ('os.environ["HF_TOKEN"] = "short"', 'os.environ["HF_TOKEN"] = "…"'),
        ('token: str = "short"', 'token: str = "…"'),
        ('get(url, auth=("bob", "hunter"))', 'get(url, auth=("…", "…"))'),
        ('connect("Winter2026")', 'connect("…")'),
        ("batch['attention_mask'].to('cuda:0'), '#', \"bfloat16\"", None),
        ('tokenizer(texts, padding="max_length")', None),
    ],
)
def test_code(code, shown):
    assert masked_code(code) == (shown or code)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (f"KEY={KEY} train.py --a {KEY} --b={KEY} {KEY}", "KEY=… train.py --a … --b=… …"),
        (f"train.py --a {KEY}== --wandb-key abc", "train.py --a … --wandb-key …"),
        ("train.py --token abc --api-key=abc", "train.py --token … --api-key=…"),
        ("train.py --gradient_accumulation_steps 4 --max-tokens=9 'a b'", None),
        ("cd ../the-main-checkout-2 && python3.11 a/long/path/to/train_v2.py", None),
    ],
)
def test_commands(command, shown):
    assert masked_command(command) == (shown or command)


def test_a_traceback_keeps_its_paths():
    place = '  File "/a/long/path/to/train.py", line 3\n'
    assert masked_traceback(f'{place}    post("{KEY}")\n') == f'{place}    post("…")\n'


def test_every_quoted_line_is_masked_even_inside_a_longer_string(tmp_path):
    (script := tmp_path / "train.py").write_text(f"work('''\n{KEY}''', 1)")
    assert Line(str(script), 2).code == "''', 1)"

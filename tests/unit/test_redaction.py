"""What counts as a secret in text, and what does not."""

import sys

import pytest

from safedist._base.secrets.redaction import redact
from safedist._base.text import excerpt
from safedist._job.sinks.files import write_file

SECRET = "s3cr3t0123456789"


@pytest.mark.parametrize(
    "text",
    [
        "train.py --token {} --lr 1",
        "train.py --hf-token={}",
        "Command '['upload', '--api-key', '{}']' returned 1",
        "curl -u me:{} localhost",
        "Command '['sshpass', '-p', '{}', 'scp']' returned 1",
        "mysql -u me -p{} runs",
        "docker login -u me -p {}",
        "curl -H 'Authorization: Basic {}' localhost",
        "headers={{'Authorization': 'Bearer {}'}}",
        'headers={{"Authorization": "Token {}"}}',
        'headers["Authorization"] = "Basic {}"',
        'requests.get(url, auth=("me", "{}"))',
        "401 for {{'auth': ('me', '{}')}}",
        '{{"credentials": ["me", "{}"]}}',
        "Command '['wandb', 'login', '{}0123456789']' returned 1",
        "POST https://hooks.slack.com/services/T0/B0/{} failed",
        "X-Api-Key: {}",
        "Cookie: a=1; session={}",
        "GET /data?sv=2021&sig={}&se=1",
        "GET /data?X-Amz-Credential={}",
        "postgres://me:p@{}@localhost/db",
        'wandb.login(key="{}")',
        'API_KEY: str = "{}"',
        'os.environ["HF_TOKEN"] = "{}"',
        '{{"apiKey": "{}"}}',
        "connect(password='a {}')",
        'login("sk-proj-{}")',
        "aws_secret_access_key = {}",
        "wandb_key: {}",
        "the token {} has expired",
        "Server=db;Pwd={};",
        "settings['db_pw'] = '{}'",
        "Max retries exceeded with url: /services/T000/B000/{}",
    ],
)
def test_a_credential_is_blanked(text):
    blanked = redact(text.format(SECRET), {})
    assert SECRET not in blanked and "<redacted>" in blanked
    assert redact(blanked, {}) == blanked


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'encoder.weight'",
        'Missing key(s) in state_dict: "encoder.weight"',
        "unexpected key: encoder.weight",
        "wait timeout after 60000ms, keys: /default_pg/0",
        "sorted(files, key=operator.itemgetter(1))",
        'load(tokenizer="bert-base-uncased", token=args.hf_token, max_tokens=100000000)',
        "login failed_for_an_unknown_reason",
        "key = layer1.0.downsample.weight, PWD=/tmp/tmpq8z1x7k2",
        'feed(monkey="bananarama")',
        'login(token=os.environ["HF_TOKEN"])',
    ],
)
def test_ordinary_text_is_kept(text):
    assert redact(text, {"TOKENIZER": "bert-base-uncased"}) == text


def test_a_variables_value_is_blanked_in_any_form_and_before_the_text_is_cut(monkeypatch):
    monkeypatch.setenv("UPLOAD_SECRET", f"{SECRET}/+")
    assert redact(f"/x/{SECRET}%2F%2B") == "/x/<redacted>"
    assert excerpt(f"sent {SECRET}/+ to the server", 20) == "sent <redacted> t..."


RANDOM = "Zq81kfP0x7LmT4vB9"


@pytest.mark.parametrize(
    ("name", "value", "quoted"),
    [
        ("THING", RANDOM, RANDOM),
        ("THING", "9f86d081884c7d659a2feaa0c55ad015", None),
        ("THING", "123e4567-e89b-12d3-a456-426614174000", None),
        ("THING", "wJalrXUtnFEMI/K7MDENG/bPxRfiCY3kq0Zt81Lm", None),
        ("THING", "k3(Xp,9z]Q&b", None),
        ("THING", "Summer2024!", None),
        ("THING", f"me:{RANDOM}", RANDOM),
        ("THING", f'{{"user": "me", "code": "{RANDOM}"}}', RANDOM),
        ("THING", "Server=db;Password=swordfish;", "swordfish"),
        ("DATABASE", "postgres://me:open%20sesame@db/x", "open sesame"),
        ("CACHE", "redis://:open/sesame1@localhost:6379/0", "open/sesame1"),
        ("CHAT", f"https://localhost/in/{RANDOM}", RANDOM),
        ("SAFEDIST_WEBHOOK", "https://localhost/in/hush-hush", "/in/hush-hush"),
        ("SESSION_ID", RANDOM, None),
        ("DB_PWD", "open/sesame1", None),
        ("DB_PWD", "hunter2", None),
        ("DB_PASSWORD", "correct horse battery", None),
    ],
)
def test_a_value_is_blanked_under_any_name(monkeypatch, name, value, quoted):
    text = f"refused {quoted or value}, sorry"
    assert redact(text, {name: value}) == "refused <redacted>, sorry"
    option = "--" + name.lower().replace("_", "-")
    for arguments in ([option, value], [f"{option}={value}"], [f"+job.{name.lower()}={value}"]):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        assert redact(text) == "refused <redacted>, sorry"


@pytest.mark.parametrize(
    "arguments",
    [
        "--x /tmp/tmpq8z1x7k2/9f86d081884c7d65 runs/9f86d081884c7d65/last ckpt_9f86d081884c.pt",
        "--x s3://bucket/9f86d081884c7d65/shard-{000..999}.tar https://localhost/org/resnet50",
        "--x 1234567890 1.5e-05 3x224x224x3 2024-01-01T12:00:00 10.0.0.17:29500 7.5;8.0+PTX",
        "--x validation my_package.train_v2 Qwen2ForCausalLM meta-llama/Llama-3.1-8B-Instruct",
        "--x ip-10-0-1-23.ec2.internal gpu[008-011] max_split_size_mb:128 ^INIT,COLL",
        "--master-addr trainer-7d9f8b6c5d-x2k4p --run-id 123e4567-e89b-12d3-a456-426614174000",
        "--x /NAS1/me@corp.org/q8z1x7k2m4 2024-01-01/q8z1x7k2m4/x /data/Q8Z1X7K2M4/images/train",
        "--x /runs/q8z1x7k2m4 q8z1x7k2m4",
        "--checkpoint-key teacher_backbone --eos-token <|endoftext|> --credentials /etc/gcp/a.json",
    ],
)
def test_harmless_values_are_kept(monkeypatch, arguments):
    monkeypatch.setattr(sys, "argv", arguments.split())
    text = " ".join(word for word in sys.argv if not word.startswith("--"))
    assert redact(text) == text


def test_a_password_that_is_a_word_stays_in_paths_and_names():
    text = "postgres: /opt/postgres/x.py, postgres.connect(postgres_url)"
    assert redact(text, {"DB_PASSWORD": "postgres"}) == text.replace("postgres", "<redacted>", 1)


@pytest.mark.parametrize("newline", ["\n", "\\n", '\\n"\n    "'])
@pytest.mark.parametrize("end", [["Ab3=", "-----END RSA PRIVATE KEY-----"], []])
def test_a_private_key_is_blanked_also_without_its_end(newline, end):
    key = newline.join(["-----BEGIN RSA PRIVATE KEY-----", RANDOM * 3, RANDOM * 3, *end])
    blanked = redact(f"bad {key}\nValueError: no", {})
    assert RANDOM not in blanked and "Ab3" not in blanked and blanked.endswith("\nValueError: no")


def test_only_an_attempts_folder_is_hidden_from_git(tmp_path):
    write_file(str(tmp_path / "report.txt"), "")
    write_file(str(tmp_path / "7/attempt-0-ab12/report.txt"), "")
    assert list(tmp_path.rglob(".gitignore")) == [tmp_path / "7/attempt-0-ab12/.gitignore"]


def test_a_key_that_ends_like_a_file_name_is_blanked_and_a_file_name_is_not():
    variables = {"MAPS_KEY": "Xk29fLq0Zp7Rw4Tn.ab", "TLS_KEY": "server-private.pem"}
    assert redact(" ".join(variables.values()), variables) == "<redacted> server-private.pem"

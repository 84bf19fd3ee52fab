"""Forms in which configs hold credentials, and ordinary values that resemble them. No credential is real."""

import json
import random
import string

_RANDOM = random.Random(0)
ALPHANUMERIC = string.ascii_letters + string.digits
HEXADECIMAL = string.hexdigits[:16]


def generate_text(length, alphabet=ALPHANUMERIC):
    return "".join(_RANDOM.choices(alphabet, k=length))


# Under these names even a dictionary word is a secret.
PASSWORD_NAMES = """
    pass pwd pw password passwd passphrase PGPASSWORD MYSQL_PWD dbPassword db_pass dbpass mongo_pass
    password_prod password2 keystore_password secret clientSecret SECRET_KEY secret_key_base api_key api_key_2
    apikey X-Api-Key aws_secret_access_key aws_access_key_id account_key private_key ssh_key signing_key
    license_key subscription_key credentials creds Authorization connection_string webhook_url mnemonic
    webhook_secret WANDB_API_KEY kaggle_key
""".split()  # noqa: SIM905
# Under these names a generated value is a secret.
KEY_NAMES = """
    token hf_token use_auth_token accessToken refresh_token telegram_token vendor_token sas_token key
    vendor_key github_pat jwt bearer auth cookie session_cookie password_for_replica vendor_pass secret_id
""".split()  # noqa: SIM905
# Each is a prefix, the length of the generated part, and its alphabet. They need no name.
TOKEN_FORMATS = {
    "Hugging Face": ("hf_", 34, string.ascii_letters),
    "GitHub": ("ghp_", 36),
    "GitHub, fine-grained": ("github_pat_", 82),
    "GitLab": ("glpat-", 20),
    "OpenAI": ("sk-proj-", 120),
    "Anthropic": ("sk-ant-api03-", 95),
    "Google": ("AIza", 35),
    "Google OAuth": ("ya29.", 80),
    "AWS": ("AKIA", 16, string.ascii_uppercase + "234567"),
    "Slack": ("xoxb-1234567890-1234567890-", 24),
    "Stripe": ("sk_live_", 24),
    "npm": ("npm_", 36),
    "PyPI": ("pypi-", 90),
    "Databricks": ("dapi", 32, HEXADECIMAL),
    "Groq": ("gsk_", 52),
    "Replicate": ("r8_", 37),
    "NVIDIA": ("nvapi-", 64),
    "Vault": ("hvs.", 90),
    "Telegram": ("123456789:AA", 33),
    "JWT": (f"eyJ{generate_text(20)}.eyJ{generate_text(40)}.", 43),
    "Slack webhook": ("https://hooks.slack.com/services/T000/B000/", 24),
    "Discord webhook": ("https://discord.com/api/webhooks/1234/", 68),
    "Sentry DSN": ("https://", 32, HEXADECIMAL),
}
PASSWORD = "Hunter2-Alpha1"
TEXTS = {
    "URL": "postgresql://me:{}@db:5432/app",
    "URL without a user": "redis://:{}@cache",
    "DSN without a scheme": "me:{}@tcp(db:3306)/app",
    "JDBC": "jdbc:mysql://db/app?user=me&password={}",
    "libpq": "host=db user=me password={} port=1",
    "ODBC": "Driver=x;Uid=me;Pwd={};",
    "Azure": "AccountName=me;AccountKey={};EndpointSuffix=example.net",
    "signed URL": "https://example.org/a?X-Amz-Signature={}&b=1",
    "SAS URL": "https://example.org/a?sv=1&sig={}",
    "query token": "https://example.org/a?access_token={}",
    "basic authorization": "Authorization: Basic {}",
    "bearer": "Bearer {}",
    "header": "curl -H 'X-Api-Key: {}' example.org",
    "cookie header": "Cookie: sessionid={}; theme=dark",
    "curl user": "curl -u me:{} example.org",
    "flag": "login --password {} --verbose",
    "flag with =": "login --api-key={}",
    "variable": "PGPASSWORD={} psql",
    "netrc": "machine example.org login me password {}",
    "JSON": json.dumps({"user": "me", "password": "{}"}),
    "YAML": "db:\n  password: {}\n",
    "INI": "[default]\naws_secret_access_key = {}\n",
    "PEM": "-----BEGIN OPENSSH PRIVATE KEY-----\n{}\n-----END OPENSSH PRIVATE KEY-----",
}
CONTAINERS = {
    "list of keys": {"api_keys": [PASSWORD]},
    "mapping of keys": {"api_keys": {"vendor": PASSWORD}},
    "mapping of passwords": {"passwords": {"me": PASSWORD}},
    "nested credentials": {"credentials": {"vendor": {"code": PASSWORD}}},
    "auth pair": {"auth": ("me", PASSWORD)},
    "auth text": {"auth": f"me:{PASSWORD}"},
    "cookie text": {"cookie": f"sessionid={PASSWORD}"},
    "cookie jar": {"cookies": {"sessionid": PASSWORD}},
    "header pairs": {"headers": [["X-Api-Key", PASSWORD]]},
    "variable list": {"env": [{"name": "DB_PASSWORD", "value": PASSWORD}]},
    "argument list": {"args": ["--password", PASSWORD]},
}


def iter_credential_forms():
    for name in PASSWORD_NAMES:
        yield name, ({name: "sunshine"}, "sunshine")
    for name in KEY_NAMES:
        yield name, ({name: (secret := generate_text(32))}, secret)
    for name, (prefix, *arguments) in TOKEN_FORMATS.items():
        secret = generate_text(*arguments)
        yield f"{name} token", ({"note": prefix + secret + "@example.org/1" * (name == "Sentry DSN")}, secret)
    for name, template in TEXTS.items():
        yield f"{name} in text", ({"note": template.replace("{}", PASSWORD)}, PASSWORD)
    for name, value in CONTAINERS.items():
        yield name, (value, PASSWORD)
    yield "numeric password", ({"password": 918273}, "918273")
    yield "UUID key", ({"vendor_key": "3f2b8c1e-77aa-4c0d-9e51-0b6d2f4a8c93"}, "3f2b8c1e")


#: By name, a config and the secret in it.
CREDENTIAL_FORMS = dict(iter_credential_forms())

ORDINARY_VALUES = [
    {"dir": "hf_SegformerForSemanticSegmentation"},
    {"dir": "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"},
    {"dir": "runs/hf_Wav2Vec2ForSequenceClassification/version_12"},
    {"dir": "hf_cache/gpt2-xl_lr3e-4_bs128_wd0.1/ckpt"},
    {"dir": "sk-learn-baseline-v2-lr0.001-bs32-seed42"},
    {"revision": generate_text(40, HEXADECIMAL)},
    {"experiment_key": generate_text(32, HEXADECIMAL)},
    {"cache_key": generate_text(32, HEXADECIMAL)},
    {"public_key": generate_text(44)},
    {"key": "datasets/2024/shard-000123.tar"},
    {"key": "model.layers.12.self_attn.q_proj"},
    {"image_key": "observation.images.cam_0"},
    {"keys": ["image", "label"]},
    {"num_key_value_heads": 8, "key_dim": 64, "pad_token_id": 1000},
    {"lang_token": "__label__eng_Latn", "image_token": "<|vision_pad_0001|>"},
    {"pass": "forward", "backward_pass": "fp16_fused_v2", "low_pass": "butter4_300hz"},
    {"pw": 512, "cls_pw": 1.0, "pin_memory": "auto"},
    {"pwd": "/data/project1"},
    {"password_file": "/run/secrets/db1", "password_env": "DB_PASSWORD", "password_min_length": 128},
    {"api_key": "${oc.env:API_KEY}", "password": "???", "token": "<your token>", "secret": "MY_APP_SECRET"},
    {"private_key": "~/.ssh/id_ed25519", "credentials": "service-account-123.json"},
    {"credentials": {"region": "us-east-1", "user": "team42-bot", "profile": "default"}},
    {"secret_name": "prod-db-2024", "secret_sharing": "shamir"},
    {"auth": "basic", "cookie": "chocolate"},
    {"prompt": "Enter your password: then press return"},
    {"image": "registry.example.org/pytorch:2.1.0-Cuda12@sha256:0123"},
    {"repository": "git@example.org:team/project.git"},
    {"url": "https://example.org/data?key=train/part1.csv&page=2"},
    {"stop_words": ["password", "secret"]},
]

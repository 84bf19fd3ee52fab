"""Detection of secrets inside text, by their syntax or by an issuer's token format. Imports no torch.

Every repetition that can backtrack is bounded, so a search is linear in the length of an untrusted text.
"""

import re
from collections.abc import Iterator

from lightning_cfg.graph.redaction.names import Sensitivity, classify_name
from lightning_cfg.graph.redaction.values import is_certain_secret, is_placeholder, is_random

type Span = tuple[int, int]

# Most formats are those of the default rules of gitleaks. No ordinary name starts with these prefixes.
_UNIQUE_PREFIXES = r"""
    AGE-SECRET-KEY- AIza AKCp ABSK ATATT CLOJARS_ EAA[AMC] EZ[AT]K FLWSECK\w{0,5}- GOCSPX- GR1348941 HRKU-
    LTAI PMAK- api_org_ bedrock-api-key- dckr_pat_ do[opr]_v1_ dp\.pt\. dt0c01\. duffel_(?:live|test)_
    eyJrIjoi fio-u- gh[opsru]_ github_pat_ gl(?:agent|cbt|dt|ffct|imt|oas|pat|ptt|rt|soat)- glsa_ lin_api_
    lsv2_(?:pt|sk)_ nvapi- ops_eyJ pcsk_ pscale_\w{2,5}_ rdme_ rubygems_ [rs]k_(?:live|prod|test)_
    shippo_(?:live|test)_ shp(?:at|ca|pa|ss)_ sha256~ sntry[su]_ sq0(?:atp|csp)- tk-us- tskey- whsec_ xapp-
    xkeysib- xox[abeoprs][-.] ya29\.
"""
# These also start ordinary names, such as `hf_SegformerForSemanticSegmentation`.
_AMBIGUOUS_PREFIXES = r"""
    API- SG\. dapi fm[12][ar]?_ fo1_ glc_ glft- gsk_ hv[bs]\. ico- npm_ ntn_ p8e- pnu_ pplx- pul- pypi- r8_
    sgp_ sk- wandb_v1_ xai-
"""
_AMBIGUOUS_TOKEN = re.compile(
    rf"""(?<![A-Za-z0-9])(?:
        (?:{"|".join(_AMBIGUOUS_PREFIXES.split())})([\w.+/=-]{{20,}}) | hf_([A-Za-z0-9]{{30,}})
    )""",
    re.VERBOSE | re.ASCII,
)
# A unique prefix, an AWS key id, a JWT, a Telegram bot token, an Azure client secret or a Terraform token.
_UNIQUE_TOKEN = re.compile(
    rf"""(?<![A-Za-z0-9])(?:
        (?:{"|".join(_UNIQUE_PREFIXES.split())})[\w.+/=-]{{16,}}
        | A(?:KIA|SIA|BIA|CCA)[A-Z0-9]{{16}}\b
        | eyJ[\w-]{{10,500}}+\.eyJ[\w.-]{{10,}}
        | \d{{6,12}}:AA[\w-]{{30,}}
        | [\w~.]{{3}}\dQ~[\w~.-]{{31,34}}
        | \w{{14}}\.atlasv1\.[\w=-]{{60,}}
    )""",
    re.VERBOSE | re.ASCII,
)
# Every pattern needs a separator or a long word, which most names and values lack.
_CANDIDATE_TEXT = re.compile(r"[=:@ ]|\S{20}")
_TOKEN_CANDIDATE = re.compile(r"[\w.:~+/=-]{20,}", re.ASCII)

# Each is a substring that a match must contain, and a pattern whose last matched group is the secret.
# A quotation mark ends a URL, because a tokenizer's JSON has both "://" and "@" among its tokens.
_SYNTAX_PATTERNS = [
    ("://", r"""://(?: [^\s/:@"]{0,200}:([^\s/"]{1,500})@ | ([\w-]{20,500})@ )"""),
    ("@", r"""(?<![\w.:/-])\w{1,64}[:/]((?=[^\s@]{0,200}\d)(?=[^\s@]{0,200}[A-Z!\#$%&*])
        [^\s/@"]{8,200})@(?!sha)\w"""),
    ("=", r"""[?&;](?i:[\w-]{0,30}signature|sig)=([^\s&;\#"']+) | [?&]key=([\w-]{16,})(?![\w./-])"""),
    ("Bearer ", r"""\bBearer\ ((?=[\w.~+/=-]{0,99}(?:\d|[a-z][A-Z]))[\w.~+/=-]{12,})"""),
    ("uthorization", r"""[Aa]uthorization["']?:\ ?["']?(?i:basic|bearer|token)\ ([^\s"']+)"""),
    ("ookie:", r"""\b[Cc]ookie:\ ?([\w.-]{1,100}=[^\n"']+)"""),
    ("curl", r"""\s(?:-u|--user)[ =]["']?[^\s:"']{1,100}:([^\s"']+)"""),
    (" password ", r"""\blogin\ \S{1,100}\ password\ (\S+)"""),
    ("PRIVATE KEY", r"""(-----BEGIN[ A-Z0-9]{0,30}PRIVATE\ KEY[ A-Z]{0,6}-----(?s:.*?)
        (?:-----END[ A-Z0-9]{0,50}-----|\Z))"""),
    ("hook", r"""(?:hooks\.slack\.com/\w{1,20}|discord(?:app)?\.com/api/webhooks|office\.com/webhook\w{0,2}
        |hooks\.zapier\.com/hooks/catch|/open-apis/bot/v2/hook)/([\w@+/-]{12,})"""),
]  # fmt: skip
_SYNTAXES = [(substring, re.compile(pattern, re.VERBOSE)) for substring, pattern in _SYNTAX_PATTERNS]

# A name followed by a value, as in a connection string, a query, JSON, YAML, a `repr` or a command line.
# Prose also has the forms `name: value` and `name = value`. The value is in a lookahead, because it can
# contain further assignments.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])
    (?: (?P<name>[\w.-]{2,100}+)(?:=|["']:\ ?(?=["'])|(?P<prose>\ =\ |:\ ))
      | (?P<flag>--[\w.-]{2,100}+)\ (?!-) )
    (?= "(?![:,\]])([^"]{1,5000})" | '([^']{1,5000})' | ([^\s&;,"')]{1,200}) )""",
    re.VERBOSE,
)


_UNQUOTED_VALUE = re.compile(r"""[^\s&;,"')]*""")


def find_secret_spans(text: str, max_sensitivity: Sensitivity = Sensitivity.PASSWORD) -> list[Span]:
    """Return the index ranges of the secrets in ``text``. They can overlap.

    ``max_sensitivity`` limits how sensitive the name of an assignment in the text can be.
    """
    if not _CANDIDATE_TEXT.search(text):
        return []
    return [*_iter_token_spans(text), *_iter_syntax_spans(text, max_sensitivity)]


def _iter_token_spans(text: str) -> Iterator[Span]:
    for candidate in _TOKEN_CANDIDATE.finditer(text):
        yield from (match.span() for match in _UNIQUE_TOKEN.finditer(text, *candidate.span()))
        for match in _AMBIGUOUS_TOKEN.finditer(text, *candidate.span()):
            if _is_token_body(match[1] or match[2]):
                yield match.span()


def _is_token_body(body: str) -> bool:
    """Return whether ``body`` is random, rather than words or short parts as in ``gpt2-xl_lr3e-4/ckpt``."""
    longest_part = max(re.split(r"[_./-]", body), key=len)
    has_few_vowels = len(re.findall(r"[aeiou]", longest_part, re.IGNORECASE)) < len(longest_part) / 4
    return len(longest_part) >= 14 and (has_few_vowels or is_random(longest_part))


def _iter_syntax_spans(text: str, max_sensitivity: Sensitivity) -> Iterator[Span]:
    for substring, pattern in _SYNTAXES:
        for match in pattern.finditer(text) if substring in text else ():
            if not is_placeholder(match[match.lastindex or 0]):
                yield match.span(match.lastindex or 0)
    end = 0
    for match in _ASSIGNMENT.finditer(text) if "=" in text or ":" in text or "--" in text else ():
        if match.start() < end:
            continue
        value_group = match.lastindex or 0
        limit = min(max_sensitivity, Sensitivity.PASSWORD_LIKE) if match["prose"] else max_sensitivity
        if is_certain_secret(min(classify_name(match["name"] or match["flag"]), limit), match[value_group]):
            start, end = match.span(value_group)
            # The pattern matches only the start of a long value.
            if remainder := _UNQUOTED_VALUE.match(text, end):
                end = remainder.end()
            yield start, end

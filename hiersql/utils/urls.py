"""Recognition of URLs, and redaction of the passwords in any text."""

import re

# One slash is enough, since `Path` collapses two. A single letter is a Windows drive.
_SCHEME = re.compile(r"\s*((?:jdbc:)?[a-z][\w+.-]+):/", re.IGNORECASE)
# A password may contain any character, so it extends to the last @ of the line, unless it looks like a port.
_USER_INFO_PASSWORD = re.compile(
    r"(\w(?<!\bfile):/+[^\s:/\[]*:)(?:(?!\d+[\s/,:?#]).*|\S*)(?=@)", re.IGNORECASE
)
_PARAMETER_PASSWORD = re.compile(r"([?&;]\w*(?:password|passwd|pwd)=).+", re.IGNORECASE)
_KEYWORD_PASSWORD = re.compile(r"((?:password|passwd|pwd)=)(?:'.*'|\S+)", re.IGNORECASE)


def get_url_scheme(text: str) -> str | None:
    """Return the lower-case scheme of `text`, or None if it is not a URL."""
    match = _SCHEME.match(text)
    return match[1].lower() if match else None


def redact_passwords(text: str) -> str:
    """Replace the passwords of URLs and connection strings with `***`. Where their end is unclear, more is replaced."""
    for pattern in (_PARAMETER_PASSWORD, _USER_INFO_PASSWORD, _KEYWORD_PASSWORD):
        text = pattern.sub(r"\1***", text)
    return text


def has_password(text: str) -> bool:
    return redact_passwords(text) != text

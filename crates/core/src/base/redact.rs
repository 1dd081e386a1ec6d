//! Keeps the credentials in URLs out of everything that Nilas writes or prints.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// A URL's scheme, and then its user and password. People leave `@` and `/` in passwords unescaped, so
/// the first form takes the last `@` before the path, and the second allows a slash after anything but
/// a port number.
static USER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"(\w+)://(?:[^\s"/?#]*@|[^\s"/?#:\[]*:[0-9]*[^\s"0-9/,][^\s"@:]*@)"#)
});
/// All that follows a URL's scheme, up to a space or a quote.
static AFTER_SCHEME: LazyLock<Regex> = LazyLock::new(|| pattern(r#"://[^\s"]+"#));
/// A parameter whose name says that it is a secret, as in a signed URL.
static PARAMETER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"(?i)([?&;#](?:[\w.-]*(?:token|secret|password|passwd|signature|credential|api[_-]?key|",
        r"access[_-]?key(?:[_-]?id)?|secret[_-]?key)|pwd|sig|key|auth)=)[^&;#]+"
    ))
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Returns `text` with `***` in place of each URL's user, password and secret parameters.
pub(crate) fn redact(text: &str) -> Cow<'_, str> {
    if !text.contains("://") {
        return Cow::Borrowed(text);
    }
    let text = USER.replace_all(text, |url: &Captures| match &url[1] {
        // Azure's file systems name the container before the `@`.
        "abfs" | "abfss" | "wasb" | "wasbs" => url[0].to_owned(),
        scheme => format!("{scheme}://***@"),
    });
    let text = AFTER_SCHEME.replace_all(&text, |url: &Captures| {
        PARAMETER.replace_all(&url[0], "${1}***").into_owned()
    });
    Cow::Owned(text.into_owned())
}

/// Whether credentials have been taken out of a URL in `text`.
pub fn was_redacted(text: &str) -> bool {
    text.contains("://***@") || (text.contains("://") && text.contains("=***"))
}

/// Returns settings in the form that is stored, logged and compared: without credentials, and with
/// sorted keys, whether or not some crate has turned on `serde_json`'s `preserve_order`.
pub(crate) fn recordable(mut settings: Value) -> Value {
    redact_strings(&mut settings);
    settings.sort_all_objects();
    settings
}

fn redact_strings(value: &mut Value) {
    match value {
        Value::String(text) => *text = redact(text).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(redact_strings),
        Value::Object(fields) => {
            for (name, mut field) in std::mem::take(fields) {
                redact_strings(&mut field);
                fields.insert(redact(&name).into_owned(), field);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

//! The keys `replicas` and `fallbacks`. No error here shows a value that may be a header's.

use super::value::{Keys, Setting, Value};
use crate::policy::BuildError;
use crate::routes::{Endpoint, Endpoints};

const FORM: &str =
    "write each as \"https://host\" or { url = \"https://host\", headers = { name = \"value\" } }";

pub(crate) fn read(keys: &mut Keys<'_>) -> Result<Endpoints, BuildError> {
    let mut replicas = keys.take("replicas");
    let word = replicas.take_if(|setting| matches!(setting.value, Value::Text(_)));
    if let Some(word) = word.as_ref().filter(|word| word.word() != "dns") {
        return Err(word.refuse("expected a list; put it in [brackets], or write \"dns\""));
    }
    let list = |list: Option<Setting<'_>>| list.map(|list| list.each(endpoint)).transpose();
    Ok(Endpoints {
        is_dns: word.is_some(),
        replicas: list(replicas)?,
        fallbacks: list(keys.take("fallbacks"))?,
    })
}

fn endpoint(setting: &Setting<'_>) -> Result<Endpoint, BuildError> {
    if let Value::Text(_) = setting.value {
        return setting.text().map(Endpoint::new);
    }
    let mut keys = setting.table(FORM)?.secret();
    let (url, headers) = (keys.take("url"), keys.take("headers"));
    let mut names = |key| {
        let list = keys.take(key).map(|list| list.each(Setting::text));
        list.transpose().map(Option::unwrap_or_default)
    };
    let (forward, drop) = (names("forward")?, names("drop")?);
    keys.finish()?;
    let mut endpoint = Endpoint::new(url.ok_or_else(|| setting.refuse(FORM))?.text()?);
    for (name, value) in headers
        .map(|table| table.table(FORM))
        .transpose()?
        .into_iter()
        .flat_map(Keys::all)
    {
        endpoint = endpoint.header(name, value.text()?);
    }
    Ok(endpoint.forward(forward).drop(drop))
}

//! How a reqwest client was built. It shows that only in its `Debug` text, which is read here. What
//! the text does not show counts as the least safe setting.

use std::any::Any;

use http::HeaderName;
use reqwest::Client;

use crate::http::ClientSetup;
use crate::integrations::dialer::Dialer;

/// The setup of a client behind other layers, which hide it.
pub(super) const UNSEEN: ClientSetup = ClientSetup {
    default_headers: None,
    follows_redirects: true,
};

pub(super) fn of(service: &dyn Any) -> ClientSetup {
    let Some(text) = describe(service) else {
        return UNSEEN;
    };
    // Each header has a line of its own, and a value cannot hold a line break.
    let header = |line: &str| {
        let (name, value) = line.trim_start().strip_prefix('"')?.split_once("\": ")?;
        Some((name.parse::<HeaderName>().ok()?, value == "Sensitive,"))
    };
    let lines = text
        .split_once("\n    default_headers: {\n")
        .map(|(_, rest)| rest.lines());
    ClientSetup {
        default_headers: lines.and_then(|lines| {
            lines
                .take_while(|line| *line != "    },")
                .map(header)
                .collect()
        }),
        follows_redirects: !text.contains("\n    redirect_policy: \"Policy(None)\","),
    }
}

/// Whether it is a bare client with no decompression.
pub(super) fn never_decodes(service: &dyn Any) -> bool {
    let text = describe(service).unwrap_or_default();
    text.split_once("\n    accepts: Accepts")
        .is_some_and(|(_, rest)| {
            let mut decoders = rest
                .lines()
                .skip(1)
                .take_while(|line| line.starts_with("        "));
            decoders.all(|line| line.ends_with(": false,"))
        })
}

fn describe(service: &dyn Any) -> Option<String> {
    let built = || Some(service.downcast_ref::<Dialer<Client>>()?.parts().0);
    let client = service.downcast_ref::<Client>().or_else(built)?;
    Some(format!("{client:#?}"))
}

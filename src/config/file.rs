use http::Method;
use serde::Deserialize;

use super::value::{Keys, Setting, Value};
use super::{endpoints, policy};
use crate::policy::{BuildError, Policy, PolicyBuilder};
use crate::routes::{Endpoints, Match, Routes};

/// Routes and policies as a file gives them, in any self-describing serde format.
///
/// A route inherits what it leaves out from `default`. [`build`](Self::build) checks everything:
/// an unknown key or a bad value is an error that names the route, the key and the value.
///
/// ```
/// use tower_reprise::{Config, RetryLayer};
///
/// let config: Config = toml::from_str(r#"
///     [default]
///     max_attempts = 3
///
///     [[route]]
///     path = "/v1/completions"
///     idempotent = true
/// "#)?;
/// let layer = RetryLayer::new(config.build()?);
/// # Ok::<(), tower_reprise::BoxError>(())
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct Config(std::collections::BTreeMap<String, Value>);

impl Config {
    /// The routes.
    pub fn build(&self) -> Result<Routes, BuildError> {
        self.build_on(Policy::builder())
    }

    /// The routes, with what the file leaves out taken from `base`. This is how they get
    /// classifiers and hooks.
    pub fn build_on(&self, base: PolicyBuilder) -> Result<Routes, BuildError> {
        let mut file = Keys::new("", &self.0);
        let (default, routes) = (file.take("default"), file.take("route"));
        file.finish()?;

        let read_default = |table: Setting<'_>| {
            let mut keys = table.top_table("write it as [default]")?;
            let builder = policy::read(base.clone(), &mut keys)?;
            keys.finish()?;
            Ok(builder)
        };
        let in_default = |error: BuildError| error.at("default");
        let default = default
            .map_or(Ok(base.clone()), read_default)
            .map_err(in_default)?;
        let mut builder = Routes::builder(default.clone().build().map_err(in_default)?);

        let routes = routes.map(|list| list.list("write each route as [[route]]"));
        for (index, route) in routes.transpose()?.into_iter().flatten().enumerate() {
            let mut requests = Match::default();
            let route = read_route(&route, &mut requests, default.clone());
            let (policy, endpoints) = route.map_err(|error| error.at(requests.place(index + 1)))?;
            builder = builder.route_to(requests, policy, endpoints);
        }
        builder.build()
    }
}

/// Fills in `requests` as it goes, so that an error can say which route it is in.
fn read_route(
    route: &Setting<'_>,
    requests: &mut Match,
    inherited: PolicyBuilder,
) -> Result<(Policy, Endpoints), BuildError> {
    let mut keys = route.top_table("write each route as [[route]]")?;
    if let Some(name) = keys.take("name") {
        *requests = requests.clone().named(name.text()?);
    }
    if let Some(path) = keys.take("path") {
        *requests = requests.clone().and_path(path.text()?);
    }
    if let Some(host) = keys.take("host") {
        *requests = requests.clone().and_host(host.text()?);
    }
    if let Some(methods) = keys.take("methods") {
        *requests = requests.clone().and_methods(methods.each(method)?);
    }
    let builder = policy::read(inherited, &mut keys)?;
    let endpoints = endpoints::read(&mut keys)?;
    keys.finish()?;
    Ok((builder.build()?, endpoints))
}

fn method(setting: &Setting<'_>) -> Result<Method, BuildError> {
    let name = setting.text()?.to_ascii_uppercase();
    let method = name.parse().ok().filter(|_| name != "*");
    method.ok_or_else(|| {
        setting.refuse("expected one method, such as \"GET\"; for any, leave it out")
    })
}

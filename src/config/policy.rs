//! The keys of a policy.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::value::{Keys, Setting, Value};
use crate::policy::{
    Budget, BuildError, Hedge, Jitter, PolicyBuilder as Builder, RESUME_AFTER, Settings, Statuses,
};
use crate::report::GRPC_CODE_NAMES;

/// `inherited`, changed by the policy's keys in `keys`.
pub(crate) fn read(mut b: Builder, keys: &mut Keys<'_>) -> Result<Builder, BuildError> {
    b = keys.apply("max_attempts", b, Setting::whole, Builder::max_attempts)?;
    if let Some(setting) = keys.take("backoff") {
        b = backoff(b, &setting)?;
    }
    b = keys.apply("ride_out", b, Setting::duration, Builder::ride_out)?;
    if let Some(setting) = keys.take("deadline") {
        b.settings.written.deadline = setting.or_auto(time_limit)?;
    }
    b = keys.apply("attempt_timeout", b, time_limit, Builder::attempt_timeout)?;
    b = keys.apply("total_timeout", b, time_limit, Builder::total_timeout)?;
    if let Some(setting) = keys.take("idle_timeout") {
        let limit = setting.or_auto(time_limit)?;
        (b.settings.idle_timeout, b.settings.resume_after) =
            (limit.flatten(), limit.is_none().then_some(RESUME_AFTER));
    }
    b = keys.apply("resume", b, Setting::flag, Builder::resume)?;
    b = keys.apply("statuses", b, statuses, Builder::statuses)?;
    b = keys.apply("not_applied", b, statuses, Builder::not_applied)?;
    b = keys.apply("elsewhere", b, statuses, Builder::elsewhere)?;
    b = keys.apply("grpc_codes", b, |s| s.each(grpc_code), Builder::grpc_codes)?;
    let Settings {
        idempotent,
        trust_keys,
        sends_once,
        ..
    } = &mut b.settings;
    for (key, flag) in [
        ("idempotent", idempotent),
        ("trust_keys", trust_keys),
        ("sends_once", sends_once),
    ] {
        *flag = keys
            .take(key)
            .map_or(Ok(*flag), |setting| setting.or_auto(Setting::flag))?;
    }
    b = keys.apply("generate_key", b, Setting::flag, Builder::generate_key)?;
    b = keys.apply("replay_limit", b, Setting::size, Builder::replay_limit)?;
    let buffer = |setting: &Setting<'_>| setting.or_none(Setting::size);
    b = keys.apply("buffer_responses", b, buffer, Builder::buffer_responses)?;
    b = keys.apply("hedge", b, |s| s.or_none(hedge), Builder::hedge)?;
    b = keys.apply("cooldown", b, Setting::flag, Builder::cooldown)?;
    b = keys.apply("fail_fast", b, Setting::flag, Builder::fail_fast)?;
    b = keys.apply(
        "inner_layer_decides",
        b,
        Setting::flag,
        Builder::inner_layer_decides,
    )?;
    let inherited = b.settings.budget.unwrap_or_default();
    let budget = |setting: &Setting<'_>| setting.or_none(|s| budget(inherited, s));
    keys.apply("budget", b, budget, Builder::budget)
}

fn backoff(mut b: Builder, setting: &Setting<'_>) -> Result<Builder, BuildError> {
    let mut keys = setting.table("write it as { base = \"200ms\", factor = 2 }")?;
    b = keys.apply("base", b, Setting::duration, Builder::base)?;
    b = keys.apply("factor", b, Setting::number, Builder::factor)?;
    if let Some(setting) = keys.take("cap") {
        b.settings.backoff.cap = setting.or_auto(Setting::duration)?;
    }
    if let Some(setting) = keys.take("spread") {
        b.settings.written.spread = setting.or_auto(Setting::flag)?;
    }
    b = keys.apply("jitter", b, jitter, Builder::jitter)?;
    keys.finish().map(|()| b)
}

fn budget(mut b: Budget, setting: &Setting<'_>) -> Result<Budget, BuildError> {
    let mut keys = setting.table("write it as { tokens = 20 }, or \"none\"")?;
    b = keys.apply("tokens", b, Setting::whole, Budget::tokens)?;
    b = keys.apply("per_answer", b, Setting::number, Budget::per_answer)?;
    b = keys.apply("per_second", b, Setting::number, Budget::per_second)?;
    b = keys.apply("patience", b, Setting::duration, Budget::patience)?;
    b = keys.apply("max_waiters", b, Setting::whole, Budget::max_waiters)?;
    keys.finish().map(|()| b)
}

fn hedge(setting: &Setting<'_>) -> Result<Hedge, BuildError> {
    const FIX: &str = "write it as { after = \"50ms\" }, { after = \"p95\" } or \"none\"";
    let mut keys = setting.table(FIX)?;
    let after = keys.take("after");
    keys.finish()?;
    let after = after.ok_or_else(|| setting.refuse(FIX))?;
    match after.word().strip_prefix('p') {
        Some(percentile) => {
            (percentile.parse().map(Hedge::Percentile)).map_err(|_| after.refuse(FIX))
        }
        None => after.duration().map(Hedge::After),
    }
}

fn time_limit(setting: &Setting<'_>) -> Result<Option<Duration>, BuildError> {
    setting.or_none(Setting::duration)
}

fn jitter(setting: &Setting<'_>) -> Result<Jitter, BuildError> {
    match &*setting.word() {
        "none" => Ok(Jitter::None),
        "equal" => Ok(Jitter::Equal),
        "full" => Ok(Jitter::Full),
        _ => Err(setting.refuse("expected \"none\", \"equal\" or \"full\"")),
    }
}

fn statuses(setting: &Setting<'_>) -> Result<Vec<u16>, BuildError> {
    let expected = "expected a status from 100 to 599, such as 429, \"5xx\" or \"502-504\"";
    let ranges = setting.each(|item| status_range(item).ok_or_else(|| item.refuse(expected)))?;
    let listed = |status: &u16| ranges.iter().any(|range| range.contains(status));
    Ok(Statuses::VALID.filter(listed).collect())
}

fn status_range(setting: &Setting<'_>) -> Option<RangeInclusive<u16>> {
    let text = match setting.value {
        Value::Whole(status) => status.to_string(),
        _ => setting.word(),
    };

    let (first, last) = match (text.strip_suffix("xx"), text.split_once('-')) {
        (Some(class), _) => (format!("{class}00"), format!("{class}99")),
        (None, Some((first, last))) => (first.to_owned(), last.to_owned()),
        (None, None) => (text.clone(), text),
    };
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    let is_valid = Statuses::VALID.contains(&first) && Statuses::VALID.contains(&last);
    (is_valid && first <= last).then_some(first..=last)
}

fn grpc_code(setting: &Setting<'_>) -> Result<i32, BuildError> {
    if let Value::Whole(_) = setting.value {
        return setting.whole();
    }
    // `DeadlineExceeded`, as tonic spells it, is `DEADLINE_EXCEEDED`.
    let plain = |name: &str| name.replace('_', "").to_ascii_lowercase();
    let word = plain(&setting.word());
    let code = (0..)
        .zip(GRPC_CODE_NAMES)
        .find(|(_, name)| plain(name) == word);
    let expected = "expected a gRPC status code, such as \"UNAVAILABLE\" or 14";
    code.map(|(code, _)| code)
        .ok_or_else(|| setting.refuse(expected))
}

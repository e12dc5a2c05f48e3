//! Collects the destinations that are in trouble.

use std::sync::Arc;

use super::table::Table;
use crate::destination::Summary;
use crate::driver::Shared;
use crate::report::{DestinationState, DestinationStatus};

/// The `tables` are those of one handle. Several may share their destinations.
pub(super) fn of(tables: &[Arc<Table>]) -> Vec<DestinationStatus> {
    let (mut lines, mut seen) = (Vec::new(), Vec::<&Shared>::new());
    for table in tables {
        let shared = &table.settings.shared;
        let (now, wall) = (shared.clock.now(), shared.clock.wall());
        let wall_at = |at| {
            wall.checked_sub(now.saturating_duration_since(at))
                .unwrap_or(wall)
        };
        for (name, since) in table
            .with_endpoints()
            .flat_map(|route| route.avoided_replicas())
        {
            let state = DestinationState::Avoided;
            if !(lines.iter())
                .any(|line: &DestinationStatus| line.state == state && line.name == name)
            {
                lines.push(DestinationStatus {
                    name,
                    has_budget_key: false,
                    state,
                    since: wall_at(since),
                    tokens: None,
                    pace: None,
                    waiters: 0,
                });
            }
        }
        if seen
            .iter()
            .any(|other| Arc::ptr_eq(&other.destinations, &shared.destinations))
        {
            continue;
        }
        seen.push(shared);
        let line = |summary: Summary| {
            let states = [
                (DestinationState::Down, summary.down_since),
                (DestinationState::Failing, summary.failing_since),
                (
                    DestinationState::Paced,
                    summary.pace.map(|(since, _)| since),
                ),
            ];
            let (state, since) =
                (states.into_iter()).find_map(|(state, since)| Some((state, since?)))?;
            Some(DestinationStatus {
                name: summary.label.name.to_string(),
                has_budget_key: summary.label.has_tenant,
                state,
                since: wall_at(since),
                tokens: Some(summary.tokens),
                pace: summary.pace.map(|(_, rate)| rate),
                waiters: summary.waiters,
            })
        };
        lines.extend(
            shared
                .destinations
                .summaries(now)
                .into_iter()
                .filter_map(line),
        );
    }
    lines.sort_by(|a, b| (&a.name, a.since).cmp(&(&b.name, b.since)));
    lines
}

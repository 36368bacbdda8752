//! Logs what has changed and why, one line each.

use tracing::{info, warn};

use crate::model::{
    checkpoint::Checkpoint,
    plan::{Decision, Entry, Plan},
};

pub fn log_plan(old: Option<&Plan>, new: &Plan) {
    for entry in &new.entries {
        let before = old.and_then(|old| old.get(&entry.frontend));
        if before.is_none_or(|before| !is_alike(before, entry)) {
            log_entry(before, entry);
        }
    }
    for entry in old
        .iter()
        .flat_map(|old| &old.entries)
        .filter(|entry| new.get(&entry.frontend).is_none())
    {
        info!(rule = %entry.rule, "{} released: no rule claims it now", entry.frontend);
    }
}

pub fn log_warnings(old: &Checkpoint, new: &Checkpoint) {
    let all = |checkpoint: &Checkpoint| {
        checkpoint
            .warnings()
            .into_iter()
            .chain(checkpoint.packet_path_fault())
            .collect::<Vec<_>>()
    };
    let known = all(old);
    for warning in all(new).iter().filter(|warning| !known.contains(warning)) {
        warn!(code = %warning.code, "{}", warning.message);
    }
}

/// A reason's wording follows unrelated pods as they come and go. Its code does not.
fn is_alike(a: &Entry, b: &Entry) -> bool {
    let decided_alike = match (&a.decision, &b.decision) {
        (Decision::Refuse(a), Decision::Refuse(b)) | (Decision::Leave(a), Decision::Leave(b)) => {
            a.code == b.code
        }
        (a, b) => a == b,
    };
    decided_alike
        && (&a.rule, a.observe, a.datapath, &a.allow_from)
            == (&b.rule, b.observe, b.datapath, &b.allow_from)
}

fn log_entry(
    before: Option<&Entry>,
    Entry {
        frontend,
        rule,
        decision,
        observe,
        ..
    }: &Entry,
) {
    let is = if *observe { "would be" } else { "is" };
    let replaced = before.and_then(Entry::backend);
    match decision {
        Decision::Redirect(backend) => match replaced.filter(|old| old.uid != backend.uid) {
            Some(old) => {
                info!(%rule, "{frontend} {is} redirected to {backend}, now the best match, in place of pod {}", old.pod)
            }
            None => info!(%rule, "{frontend} {is} redirected to {backend}, the best match"),
        },
        Decision::Refuse(reason) => {
            warn!(%rule, code = %reason.code, "{frontend} {is} refused: {}", reason.message)
        }
        Decision::Leave(reason) => {
            info!(%rule, code = %reason.code, "{frontend} is left alone: {}", reason.message)
        }
    }
}

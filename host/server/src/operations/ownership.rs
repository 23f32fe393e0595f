//! Whose cluster an operation changes, and whether it may.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::budget::BudgetState;
use raylift_sys::Reporter;

use super::OperationRequest;
use crate::tenants::Tenant;

/// `member` is none for an admin, who may change any cluster.
pub(super) fn check_owner(
    tenant: &Tenant,
    cluster: &str,
    member: Option<&str>,
    request: &OperationRequest,
) -> Result<()> {
    let options = request.common();
    check_may_change(
        tenant,
        cluster,
        member.filter(|_| !options.dry_run),
        options.adopt,
    )
    .map_err(|error| match request {
        OperationRequest::Up(request) if request.for_command => {
            error.hint("only its owner or an admin can start it or update its mounts; `rsync-up` with two paths copies other files")
        }
        _ => error,
    })
}

pub(crate) fn check_may_change(
    tenant: &Tenant,
    cluster: &str,
    member: Option<&str>,
    adopt: bool,
) -> Result<()> {
    let may_adopt = !tenant.runtime.policy().forbid_adopt;
    let owner = tenant
        .runtime
        .owner(cluster)
        .filter(|owner| member.is_some_and(|member| member != owner));
    match owner {
        Some(owner) if !(adopt && may_adopt) => {
            let hint = match may_adopt {
                true => {
                    "allow it with `--adopt`; for a cluster of your own, choose another `--cluster-name`"
                }
                false => "the tenant's policy forbids `--adopt`, so ask them or an admin",
            };
            Err(Error::new(
                ErrorKind::Denied,
                format!("cluster `{cluster}` belongs to `{owner}`"),
            )
            .hint(hint))
        }
        _ => Ok(()),
    }
}

pub(crate) fn warn_of_budgets(
    tenant: &Tenant,
    owner: Option<&str>,
    reporter: &Reporter,
) -> Result<()> {
    for budget in tenant.runtime.budgets_of(owner)? {
        if budget.state != BudgetState::Within {
            reporter.warn(
                budget.to_string(),
                Some("no machine is added once a budget is spent; `raylift usage` has the details"),
            );
        }
    }
    Ok(())
}

//! What a cluster file says about prices.

use serde_json::Value;

use crate::diagnostic::Diagnostic;
use crate::text::quoted;

/// Who else may know the price of a node type for which the file gives none.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherPrices {
    None,
    Plugin,
    /// The file's own do not count.
    Server,
}

/// What can be told offline. A launch checks `max_cost` against the other prices.
pub fn check(config: &Value, others: OtherPrices) -> Option<Diagnostic> {
    let (types, prices) = (
        config["available_node_types"].as_object()?,
        &config["raylift"]["prices"],
    );
    if others == OtherPrices::Server && prices.is_object() {
        let message = "a server goes by its operator's prices, so these have no effect";
        return Some(Diagnostic::warning("/raylift/prices", message));
    }
    let unpriced: Vec<_> = types
        .keys()
        .filter(|name| config["head_node_type"] == **name || types[*name]["max_workers"] != 0)
        .filter(|name| prices[name].is_null())
        .collect();
    let message = |consequence| {
        let types = quoted(&unpriced);
        format!("there is no price for {types}, so {consequence}")
    };
    if unpriced.is_empty() || others != OtherPrices::None {
        None
    } else if !config["raylift"]["autostop"]["max_cost"].is_null() {
        let error = Diagnostic::error(
            "/raylift/autostop/max_cost",
            message("nothing could enforce `max_cost`"),
        );
        Some(error.hint("give each type its price for an hour in `raylift.prices`"))
    } else {
        let warning = Diagnostic::warning("/raylift/prices", message("the cost may be unknown"));
        prices.is_object().then_some(warning)
    }
}

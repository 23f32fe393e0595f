//! Whose prices count for a cluster.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::cost::Prices;
use raylift_core::text::quoted;

use super::Cluster;

impl<P> Cluster<P> {
    pub(crate) fn prices(&self) -> Prices {
        self.location.prices(&self.env)
    }

    /// Whether its machines are known to cost money.
    pub(crate) fn is_billed(&self) -> bool {
        self.location.manifest().billed || !self.prices().is_empty()
    }

    /// The node types that cost an unknown amount.
    pub(crate) fn unpriced(&self) -> Vec<String> {
        match self.is_billed() {
            true => self.prices().unpriced(self.config()),
            false => Vec::new(),
        }
    }

    /// Why the plugin could not give every price.
    pub(crate) fn price_trouble(&self) -> Option<&str> {
        self.location.spec.quotes.as_ref()?.trouble.as_deref()
    }

    /// Fails where `max_cost` depends on a price that is not known.
    pub(crate) fn check_max_cost(&self) -> Result<()> {
        let (config, unpriced) = (self.config(), self.prices().unpriced(self.config()));
        let max_cost = config.raylift.autostop.and_then(|rule| rule.max_cost);
        if max_cost.is_none() || unpriced.is_empty() {
            return Ok(());
        }
        let why = self.price_trouble().map(|why| format!("\n{why}"));
        let message = format!(
            "there is no price for {}, so nothing could enforce `max_cost`{}",
            quoted(unpriced),
            why.unwrap_or_default()
        );
        Err(Error::new(ErrorKind::InvalidConfig, message).hint(match self.is_hosted() {
            true => "ask the server's operator to add a price, or use `max_age_minutes`",
            false => "give it in `raylift.prices`, and for a spot type that can fall back also in `raylift.on_demand_prices`",
        }))
    }
}

//! Figures for Prometheus. Anyone may read them, so they name no tenant.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use raylift_core::tenancy::Usage;

use crate::tenants::Tenants;

type MetricLabels = Vec<(&'static str, String)>;

pub(crate) struct Metrics {
    requests: Family<MetricLabels, Counter>,
    seconds: Family<MetricLabels, Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            requests: Family::default(),
            seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 4.0, 8))
            }),
        }
    }
}

impl Metrics {
    pub(crate) fn count(&self, route: &str, status: u16, took: Duration) {
        self.requests
            .get_or_create(&vec![
                ("route", route.into()),
                ("status", status.to_string()),
            ])
            .inc();
        self.seconds
            .get_or_create(&vec![("route", route.into())])
            .observe(took.as_secs_f64());
    }

    pub(crate) fn text(&self, all: &Tenants) -> String {
        let (mut registry, tenants) = (Registry::with_prefix("raylift"), all.all());
        registry.register(
            "requests",
            "Requests that were answered",
            self.requests.clone(),
        );
        registry.register(
            "request_seconds",
            "The time until a reply began",
            self.seconds.clone(),
        );
        let usage = tenants
            .iter()
            .fold(Usage::default(), |total, tenant| total + tenant.usage());
        let used = Usage::NAMES
            .into_iter()
            .zip(usage.amounts())
            .map(|(name, amount)| (name, "What counts against all tenants' limits", amount));
        let counts = [
            ("tenants", "Tenants", tenants.len()),
            (
                "controllers",
                "Controllers that run",
                all.factory.controllers(),
            ),
            (
                "operations",
                "Operations that have not ended",
                tenants
                    .iter()
                    .map(|tenant| tenant.operations.all().len())
                    .sum(),
            ),
        ];
        for (name, help, amount) in
            used.chain(counts.map(|(name, help, count)| (name, help, count as f64)))
        {
            let gauge = Gauge::<f64, AtomicU64>::default();
            gauge.set(amount);
            registry.register(name, help, gauge);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("a string takes any text");
        text
    }
}

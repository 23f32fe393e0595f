//! The definitions of other projects' Kubernetes resources, which the Kubernetes tests install.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::tools::{cached, run};

/// Raise it when the list changes.
const CACHE_NAME: &str = "crds-1";
const KUBERAY: &str = "ray-operator/config/crd/bases/ray.io_rayclusters.yaml";
const WRAPPER: &str = "config/crd/bases/workload.codeflare.dev_appwrappers.yaml";
const ROUTE: &str = "route/v1/zz_generated.crd-manifests/routes.crd.yaml";
const KUEUE_KINDS: [&str; 5] = [
    "clusterqueues",
    "localqueues",
    "resourceflavors",
    "workloadpriorityclasses",
    "workloads",
];

/// Each file's name, and its repository, commit and path on GitHub.
fn sources() -> Vec<(String, String)> {
    let kueue = KUEUE_KINDS.map(|kind| {
        let path = format!("config/components/crd/bases/kueue.x-k8s.io_{kind}.yaml");
        (
            format!("kueue-{kind}"),
            format!("kubernetes-sigs/kueue/8eab68778fc1b52affe165fdf5af29d1e9b4f3cb/{path}"),
        )
    });
    let others = [
        (
            "raycluster-kuberay-1.7.0",
            "ray-project/kuberay/59d663aeec13760646da3db9c1cf8cfe883e30b7",
            KUBERAY,
        ),
        (
            "raycluster-kuberay-1.1.1",
            "ray-project/kuberay/f460fda7ef6369d00feb6f2f5b919dd73074dc57",
            KUBERAY,
        ),
        (
            "appwrapper-v1beta1-mcad",
            "project-codeflare/multi-cluster-app-dispatcher/5b7ee85b759e35bf28e064660ab309f30300e400",
            WRAPPER,
        ),
        (
            "codeflare-appwrapper-v1beta2",
            "project-codeflare/appwrapper/b47a99ee8e289ddd9f968069f1fe61decbb5ef8c",
            WRAPPER,
        ),
        (
            "openshift-route",
            "openshift/api/2a3d73913b5a7caec4c57d5c3d04f51106ec4da3",
            ROUTE,
        ),
    ];
    let others = others.map(|(name, commit, path)| (name.to_owned(), format!("{commit}/{path}")));
    others.into_iter().chain(kueue).collect()
}

/// Downloads them once, from GitHub or from the mirror at `RAYLIFT_TEST_GITHUB`.
pub(crate) fn download() -> Result<PathBuf> {
    let server =
        std::env::var("RAYLIFT_TEST_GITHUB").unwrap_or("https://raw.githubusercontent.com".into());
    cached(CACHE_NAME, |directory| {
        fs_err::create_dir_all(directory)?;
        sources().iter().try_for_each(|(name, source)| {
            run(Command::new("python3")
                .args([
                    "-c",
                    "import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])",
                ])
                .arg(format!("{server}/{source}"))
                .arg(directory.join(format!("{name}.yaml"))))
        })
    })
}

/// A copy in `../shared/crds` needs no network.
pub(crate) fn directory() -> Result<PathBuf> {
    match raylift_rig::checkout().join("../shared/crds") {
        shared if shared.is_dir() => Ok(shared),
        _ => download(),
    }
}

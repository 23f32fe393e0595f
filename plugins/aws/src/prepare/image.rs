//! A node type's image: the one that it names, or a current one from SSM's public parameters.

use raylift_sdk::Result;
use raylift_sdk::json::{items, text};
use serde_json::{Value, json};

use super::Preparation;
use super::instance_type::InstanceType;
use crate::api::{EC2, SSM, Tolerate, number};
use crate::cloudwatch;
use crate::config::invalid;
use crate::data::Image;

/// The default images come with too little room for Ray, its packages and the objects that it spills.
const DEFAULT_ROOT_GIB: i64 = 100;
/// NVIDIA's open driver starts with the T4.
const WITHOUT_DRIVER: [&str; 4] = ["K80", "M60", "V100", "Radeon"];

#[derive(Clone, Copy, PartialEq)]
enum Software {
    Plain,
    /// NVIDIA's drivers, Docker and the CloudWatch agent.
    DeepLearning,
    Neuron,
}

/// The parameters of the Ubuntu image and of the Amazon Linux one, each with the user that it comes with.
fn parameters(software: Software, is_arm: bool) -> [(String, &'static str); 2] {
    let (architecture, as_debian) = if is_arm {
        ("arm64", "arm64")
    } else {
        ("x86_64", "amd64")
    };
    let paths = match software {
        Software::Plain => [
            format!("canonical/ubuntu/server/24.04/stable/current/{as_debian}/hvm/ebs-gp3/ami-id"),
            format!("ami-amazon-linux-latest/al2023-ami-kernel-default-{architecture}"),
        ],
        Software::DeepLearning => ["ubuntu-24.04", "amazon-linux-2023"].map(|system| {
            format!(
                "deeplearning/ami/{architecture}/base-oss-nvidia-driver-gpu-{system}/latest/ami-id"
            )
        }),
        Software::Neuron => ["ubuntu-24.04", "amazon-linux-2023"]
            .map(|system| format!("neuron/dlami/base/{system}/latest/image_id")),
    };
    let [ubuntu, amazon] = paths.map(|path| format!("/aws/service/{path}"));
    [(ubuntu, "ubuntu"), (amazon, "ec2-user")]
}

impl Preparation<'_> {
    fn parameter(&self, name: &str) -> Result<Option<String>> {
        let reply = self
            .api()
            .send(SSM.call("GetParameter", json!({"Name": name})));
        let reply = reply.tolerate(&["ParameterNotFound"])?;
        Ok(reply.map(|reply| text(&reply["Parameter"]["Value"]).to_owned()))
    }

    /// Its id, and the user that it comes with.
    fn default_image(
        &self,
        asks_for_deep_learning: bool,
        size: &InstanceType,
    ) -> Result<(String, &'static str)> {
        let config = &self.cluster.config;
        let needs_drivers = size.gpus.is_some()
            || !text(&config["docker"]["container_name"]).is_empty()
            || cloudwatch::has_agent(self.cluster);
        if let Some((_, model)) = &size.gpus
            && WITHOUT_DRIVER.iter().any(|start| model.starts_with(start))
        {
            self.api().warn(&format!(
                "the default image has no driver for the {model} of `{}`, so set an `ImageId` that has one",
                size.name
            ));
        }
        let choices: &[_] = match () {
            () if size.neuron_cores > 0 => &[Software::Neuron],
            () if needs_drivers => &[Software::DeepLearning],
            () if asks_for_deep_learning => &[Software::DeepLearning, Software::Plain],
            () => &[Software::Plain],
        };
        let is_arm = size.architectures.iter().any(|it| it == "arm64");
        let mut candidates = Vec::new();
        for software in choices {
            let mut both = parameters(*software, is_arm);
            both.sort_by_key(|(_, user)| config["auth"]["ssh_user"] != *user);
            candidates.extend(both);
        }
        let (region, first) = (self.api().region, &candidates[0].0);
        for (name, user) in &candidates {
            let Some(id) = self.parameter(name)? else {
                continue;
            };
            if name != first {
                self.api().warn(&format!(
                    "{region} has no `{first}`, so the image is `{name}`"
                ));
            }
            return Ok((id, user));
        }
        Err(
            invalid(format!("{region} has no default image for it at `{first}`"))
                .hint("set its `ImageId`"),
        )
    }

    pub(super) fn find_image(&self, node: &Value, size: &InstanceType) -> Result<Image> {
        let typed = text(&node["ImageId"]);
        let (id, user) = if typed.is_empty() || typed.eq_ignore_ascii_case("latest_dlami") {
            let (id, user) = self.default_image(!typed.is_empty(), size)?;
            (id, Some(user.to_owned()))
        } else if let Some(name) = typed.strip_prefix("resolve:ssm:") {
            let missing = || invalid(format!("there is no SSM parameter `{name}`"));
            (self.parameter(name)?.ok_or_else(missing)?, None)
        } else {
            (typed.to_owned(), None)
        };
        let reply = self
            .api()
            .send(EC2.call("DescribeImages", json!({"ImageId": [id]})));
        let reply = reply
            .tolerate(&["InvalidAMIID.NotFound", "InvalidAMIID.Unavailable"])?
            .unwrap_or_default();
        let Some(found) = items(&reply["ImagesSet"]).first() else {
            let problem = format!(
                "the image `{id}` is not in {}, or is not shared with you",
                self.api().region
            );
            // Another `ImageId` would replace the instances that are running.
            if self
                .instances
                .iter()
                .any(|instance| instance.field("ImageId") == id)
            {
                self.api().warn(&format!(
                    "{problem}, so no more instances can be launched from it"
                ));
                return Ok(Image {
                    id,
                    user,
                    ..Image::default()
                });
            }
            return Err(invalid(problem).hint("leave `ImageId` out for a current image"));
        };
        let architecture = text(&found["Architecture"]);
        let fits = size.architectures.iter().any(|it| it == architecture);
        if !fits && !architecture.is_empty() {
            let (size, needs) = (&size.name, size.architectures.join(" or "));
            return Err(invalid(format!(
                "the image `{id}` is for {architecture}, and `{size}` is {needs}"
            )));
        }
        let device = text(&found["RootDeviceName"]);
        let root = items(&found["BlockDeviceMapping"])
            .iter()
            .find(|it| it["DeviceName"] == device);
        let root_gib = root.and_then(|root| number(&root["Ebs"]["VolumeSize"]));
        let is_on_ebs = found["RootDeviceType"] != "instance-store" && !device.is_empty();
        Ok(Image {
            name: found["Name"]
                .as_str()
                .filter(|name| !name.is_empty())
                .unwrap_or(&id)
                .to_owned(),
            root_device: is_on_ebs.then(|| device.to_owned()),
            root_gib: root_gib.max(user.is_some().then_some(DEFAULT_ROOT_GIB)),
            id,
            user,
        })
    }
}

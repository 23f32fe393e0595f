//! The rules of a security group: those that a file wants, those that it has, and the difference.

use ipnet::IpNet;
use raylift_sdk::json::text;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Api, Call, EC2, Reply, filter, flag, number, tag_list, tag_of};
use crate::config::Permission;

/// On a group that raylift has made, and so may delete.
pub(crate) const MADE: &str = "raylift-made";
/// On a rule that raylift has added, and so may revoke: the user, a slash and the cluster.
const ADDED_BY: &str = "raylift-rule";
/// Stands for a group's own id, which a new one does not have yet.
pub(crate) const ITSELF: &str = "the group itself";
pub(crate) const EVERYONE: &str = "0.0.0.0/0";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Rule {
    pub(crate) outbound: bool,
    protocol: String,
    ports: (i64, i64),
    /// A range of addresses, or the id of a prefix list or a group.
    pub(crate) peer: String,
    /// More members of the peer, such as its `Description`. They take no part in comparisons.
    more: Value,
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        (self.outbound, &self.protocol, self.ports, &self.peer)
            == (other.outbound, &other.protocol, other.ports, &other.peer)
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.protocol.as_str(), self.ports) {
            ("-1", _) => write!(f, "all traffic"),
            (protocol, (-1, _)) => write!(f, "protocol {protocol}"),
            (protocol, (first, last)) if first == last => write!(f, "{protocol} port {first}"),
            (protocol, (first, last)) => write!(f, "{protocol} ports {first}-{last}"),
        }?;
        write!(
            f,
            " {} {}",
            if self.outbound { "to" } else { "from" },
            self.peer
        )
    }
}

impl Rule {
    /// In the one spelling that EC2 lists.
    pub(crate) fn new(protocol: &str, ports: (i64, i64), peer: &str) -> Self {
        let protocol = match protocol.to_lowercase().as_str() {
            "all" => "-1".to_owned(),
            "1" => "icmp".to_owned(),
            "6" => "tcp".to_owned(),
            "17" => "udp".to_owned(),
            "58" => "icmpv6".to_owned(),
            other => other.to_owned(),
        };
        let has_ports = protocol.starts_with(|c: char| c.is_ascii_alphabetic());
        Self {
            outbound: false,
            protocol,
            ports: if has_ports { ports } else { (-1, -1) },
            peer: peer
                .parse()
                .map_or(peer.to_owned(), |range: IpNet| range.trunc().to_string()),
            more: json!({}),
        }
    }

    pub(crate) fn all_traffic(peer: &str) -> Self {
        Self::new("-1", (-1, -1), peer)
    }

    pub(crate) fn ssh(port: i64, peer: &str) -> Self {
        Self::new("tcp", (port, port), peer)
    }

    #[must_use]
    pub(crate) fn outbound(self) -> Self {
        Self {
            outbound: true,
            ..self
        }
    }

    /// One rule for each peer.
    pub(crate) fn from_file(permission: &Permission) -> Result<Vec<Self>, String> {
        let protocol = permission.ip_protocol.to_string().replace('"', "");
        let ports = (
            permission.from_port.unwrap_or(-1),
            permission.to_port.unwrap_or(-1),
        );
        let mut rules = Vec::new();
        for (peers, key) in [
            (&permission.ip_ranges, "CidrIp"),
            (&permission.ipv6_ranges, "CidrIpv6"),
            (&permission.prefix_list_ids, "PrefixListId"),
            (&permission.user_id_group_pairs, "GroupId"),
        ] {
            for members in peers {
                let peer = members.get(key).and_then(Value::as_str);
                let peer = peer.ok_or_else(|| format!("an entry of this rule has no `{key}`"))?;
                if key.starts_with("Cidr") && peer.parse::<IpNet>().is_err() {
                    return Err(format!(
                        "`{peer}` is not a range of addresses like `203.0.113.7/32`"
                    ));
                }
                let more = Value::Object(members.clone());
                rules.push(Self {
                    more,
                    ..Self::new(&protocol, ports, peer)
                });
            }
        }
        let is_valid = (0..=ports.1).contains(&ports.0) && ports.1 <= 65535;
        match rules.first().map(|rule| rule.protocol.as_str()) {
            None => Err("this rule has no `IpRanges` or other source".into()),
            Some("tcp" | "udp") if !is_valid => {
                Err("this rule needs a `FromPort` and a `ToPort`, in order, from 0 to 65535".into())
            }
            _ => Ok(rules),
        }
    }

    fn read(listed: &Value) -> Self {
        let group = &listed["ReferencedGroupInfo"]["GroupId"];
        let peers = [
            &listed["CidrIpv4"],
            &listed["CidrIpv6"],
            &listed["PrefixListId"],
            group,
        ];
        let peer = match peers.into_iter().map(text).find(|peer| !peer.is_empty()) {
            Some(peer) if listed["GroupId"] == peer => ITSELF,
            peer => peer.unwrap_or_default(),
        };
        let [first, last] = ["FromPort", "ToPort"].map(|key| number(&listed[key]).unwrap_or(-1));
        Self {
            outbound: flag(&listed["IsEgress"]) == Some(true),
            ..Self::new(text(&listed["IpProtocol"]), (first, last), peer)
        }
    }

    pub(crate) fn admits(&self, port: i64) -> bool {
        let has_port = self.protocol == "tcp" && (self.ports.0..=self.ports.1).contains(&port);
        !self.outbound && (self.protocol == "-1" || has_port)
    }

    pub(crate) fn is_for_all(&self) -> bool {
        self.peer.ends_with("/0")
    }

    fn is_ssh(&self, port: i64) -> bool {
        self.admits(port) && self.ports == (port, port)
    }
}

/// A rule that a group has.
pub(crate) struct Listed {
    pub(crate) rule: Rule,
    id: String,
    added_by: Option<String>,
}

pub(crate) fn list(api: Api, groups: &[&str]) -> Reply<Vec<Listed>> {
    let input = json!({"Filter": [filter("group-id", groups)]});
    let read = |listed: &Value| Listed {
        rule: Rule::read(listed),
        id: text(&listed["SecurityGroupRuleId"]).to_owned(),
        added_by: tag_of(listed, ADDED_BY).map(str::to_owned),
    };
    let rules = api.list("DescribeSecurityGroupRules", input, "SecurityGroupRuleSet")?;
    Ok(rules.iter().map(read).collect())
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Maker {
    #[default]
    Raylift,
    Ray,
    Other,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Group {
    /// Empty until it is made.
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) maker: Maker,
    pub(crate) user: String,
    pub(crate) cluster: String,
    pub(crate) is_private: bool,
    pub(crate) ssh_port: i64,
    /// Those of the cluster file.
    pub(crate) typed: Vec<Rule>,
    /// Those that let the nodes reach each other.
    pub(crate) internal: Vec<Rule>,
    /// Those that let the user log in, unless another rule is about SSH.
    pub(crate) ssh: Vec<Rule>,
}

#[derive(Default)]
pub(crate) struct Difference<'a> {
    pub(crate) missing: Vec<&'a Rule>,
    pub(crate) unwanted: Vec<&'a Listed>,
}

impl Group {
    /// What must change. A rule that was added by hand stays, and so does one of a user in `other_users`,
    /// who has a cluster of the same name.
    pub(crate) fn compare<'a>(
        &'a self,
        listed: &'a [Listed],
        other_users: &[&str],
    ) -> Difference<'a> {
        let is_own = |it: &Listed| {
            let added_by = it.added_by.as_ref().and_then(|mark| mark.split_once('/'));
            added_by.is_some_and(|(user, cluster)| {
                cluster == self.cluster && (user == self.user || !other_users.contains(&user))
            })
        };
        let mut by_hand = listed
            .iter()
            .filter(|it| it.added_by.is_none() && !it.rule.outbound);
        let has_typed_ssh = self.typed.iter().any(|rule| rule.is_ssh(self.ssh_port));
        let is_rays_ssh = |it: &Listed| {
            self.maker == Maker::Ray && it.added_by.is_none() && it.rule == Rule::ssh(22, EVERYONE)
        };
        let revokes_rays_ssh = self.is_private || has_typed_ssh;

        // Someone who has written a group's rules by hand gets no defaults on top of them.
        let takes_defaults = self.maker != Maker::Other || by_hand.clone().next().is_none();
        let has_ssh_by_hand = by_hand.any(|it| {
            it.rule.admits(self.ssh_port)
                && it.rule.peer != ITSELF
                && !(revokes_rays_ssh && is_rays_ssh(it))
        });
        let ssh = if has_typed_ssh { &[][..] } else { &self.ssh };
        let mut needed: Vec<_> = self.typed.iter().collect();
        needed.extend(self.internal.iter().filter(|_| takes_defaults));
        needed.extend(ssh.iter().filter(|_| takes_defaults && !has_ssh_by_hand));

        let mut difference = Difference::default();
        for rule in needed {
            if !listed.iter().any(|it| it.rule == *rule) && !difference.missing.contains(&rule) {
                difference.missing.push(rule);
            }
        }
        let is_wanted = |rule| {
            self.typed
                .iter()
                .chain(&self.internal)
                .chain(ssh)
                .any(|it| it == rule)
        };
        let unwanted = listed
            .iter()
            .filter(|it| is_own(it) || (revokes_rays_ssh && is_rays_ssh(it)));
        difference
            .unwanted
            .extend(unwanted.filter(|it| !is_wanted(&it.rule)));
        difference
    }

    pub(crate) fn authorizing(&self, rule: &Rule) -> Call {
        let (list, key) = match rule.peer.parse() {
            Ok(IpNet::V4(_)) => ("IpRanges", "CidrIp"),
            Ok(IpNet::V6(_)) => ("Ipv6Ranges", "CidrIpv6"),
            _ if rule.peer.starts_with("pl-") => ("PrefixListIds", "PrefixListId"),
            _ => ("Groups", "GroupId"),
        };
        let mut peer = rule.more.clone();
        peer[key] = json!(if rule.peer == ITSELF {
            &self.id
        } else {
            &rule.peer
        });
        let tags = tag_list([(ADDED_BY, &*format!("{}/{}", self.user, self.cluster))]);
        let (first, last) = rule.ports;
        let input = json!({
            "GroupId": self.id,
            "IpPermissions": [{"IpProtocol": rule.protocol, "FromPort": first, "ToPort": last, list: [peer]}],
            "TagSpecifications": [{"ResourceType": "security-group-rule", "Tags": tags}],
        });
        match rule.outbound {
            true => EC2.call("AuthorizeSecurityGroupEgress", input),
            false => EC2.call("AuthorizeSecurityGroupIngress", input),
        }
    }

    pub(crate) fn revoking(&self, listed: &Listed) -> Call {
        let input = json!({"GroupId": self.id, "SecurityGroupRuleId": [listed.id]});
        match listed.rule.outbound {
            true => EC2.call("RevokeSecurityGroupEgress", input),
            false => EC2.call("RevokeSecurityGroupIngress", input),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(maker: Maker, is_private: bool, typed: Vec<Rule>) -> Group {
        Group {
            maker,
            user: "ann".into(),
            cluster: "lab".into(),
            is_private,
            ssh_port: 22,
            typed,
            internal: vec![Rule::all_traffic(ITSELF)],
            ssh: vec![Rule::ssh(
                22,
                if is_private { "10.0.0.0/8" } else { EVERYONE },
            )],
            ..Group::default()
        }
    }

    /// Each rule that the group has comes with who added it, which is empty for one by hand.
    fn changes(group: &Group, has: &[(Rule, &str)]) -> Vec<String> {
        let listed = |(rule, added_by): &(Rule, &str)| Listed {
            rule: rule.clone(),
            id: String::new(),
            added_by: Some(added_by.to_string()).filter(|mark| !mark.is_empty()),
        };
        let listed: Vec<_> = has.iter().map(listed).collect();
        let Difference { missing, unwanted } = group.compare(&listed, &["bob"]);
        let added = missing.iter().map(|rule| format!("+ {rule}"));
        added
            .chain(unwanted.iter().map(|it| format!("- {}", it.rule)))
            .collect()
    }

    #[test]
    fn only_rules_that_raylift_added_for_this_cluster_are_revoked() {
        let web = |port| Rule::new("TCP", (port, port), "203.0.113.9/24");
        let has = [
            (Rule::all_traffic(ITSELF), "ann/lab"),
            (Rule::ssh(22, EVERYONE), "ann/lab"),
            (web(1), "ann/lab"),
            (web(2), ""),
            (web(3), "ann/other"),
            (web(4), "bob/lab"),
            (web(5), "gone/lab"),
        ];
        assert_eq!(
            changes(&group(Maker::Raylift, false, vec![web(6)]), &has),
            [
                "+ tcp port 6 from 203.0.113.0/24",
                "- tcp port 1 from 203.0.113.0/24",
                "- tcp port 5 from 203.0.113.0/24"
            ]
        );
    }

    #[test]
    fn ssh_is_not_opened_to_everyone_where_someone_has_narrowed_it() {
        let (office, inside) = (
            Rule::ssh(22, "203.0.113.7/32"),
            (Rule::all_traffic(ITSELF), ""),
        );
        for maker in [Maker::Raylift, Maker::Ray, Maker::Other] {
            let has = [inside.clone(), (office.clone(), "")];
            assert_eq!(changes(&group(maker, false, vec![]), &has), [""; 0]);
        }
        let by_hand = [(Rule::new("tcp", (443, 443), EVERYONE), "")];
        assert_eq!(
            changes(&group(Maker::Other, false, vec![]), &by_hand),
            [""; 0]
        );
        let has = [inside, (Rule::ssh(22, EVERYONE), "ann/lab")];
        assert_eq!(
            changes(&group(Maker::Raylift, false, vec![office]), &has),
            [
                "+ tcp port 22 from 203.0.113.7/32",
                "- tcp port 22 from 0.0.0.0/0"
            ]
        );
    }

    #[test]
    fn a_private_cluster_closes_the_port_that_ray_opened() {
        let has = [
            (Rule::all_traffic(ITSELF), ""),
            (Rule::ssh(22, EVERYONE), ""),
        ];
        assert_eq!(changes(&group(Maker::Ray, false, vec![]), &has), [""; 0]);
        assert_eq!(
            changes(&group(Maker::Ray, true, vec![]), &has),
            [
                "+ tcp port 22 from 10.0.0.0/8",
                "- tcp port 22 from 0.0.0.0/0"
            ]
        );
    }
}

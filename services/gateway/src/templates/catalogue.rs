//! Finding, tagging, sharing and deleting templates.

use std::collections::BTreeSet;

use coppice_proto::{
    Reason,
    paging::Page,
    refusals::{snapshot_not_found, tag_not_found},
    templates::{DEFAULT_TAG, name_and_tag},
    v1::{Build, BuildState, ListTemplatesRequest, ListTemplatesResponse, Template},
};
use coppice_records::{View, keys};
use futures::{StreamExt, TryStreamExt, stream};
use tonic::Result;

use super::Draft;
use crate::{Caller, Gateway, limits};

const READ_AT_ONCE: usize = 16;

impl Gateway {
    pub(super) async fn template(&self, tenant: &str, name: &str) -> Result<Template> {
        visible(&self.records().view(), tenant, name).await?.ok_or_else(|| snapshot_not_found(name))
    }

    pub(super) async fn list_templates(
        &self,
        tenant: &str,
        request: &ListTemplatesRequest,
    ) -> Result<ListTemplatesResponse> {
        let view = &self.records().view();
        let built = view.list(&keys::templates_of(tenant)).await?.into_iter();
        let mut names: BTreeSet<_> = built.filter_map(|it| Some(it.value.template?.name)).collect();
        let mut named = view.list(&keys::name(Some(tenant), "")).await?;
        named.extend(view.list(&keys::name(None, "")).await?);
        let holders = stream::iter(named)
            .map(|name| async move { view.get(&keys::snapshot(&name.value.snapshot_id)).await });
        let holders: Vec<_> = holders.buffered(READ_AT_ONCE).try_collect().await?;
        names.extend(holders.into_iter().filter_map(|it| Some(it?.value.snapshot?.name)));
        let found =
            stream::iter(names).map(|name| async move { visible(view, tenant, &name).await });
        let found: Vec<_> = found.buffered(READ_AT_ONCE).try_collect().await?;
        let page =
            Page { size: request.page_size, token: &request.page_token, oldest_first: false };
        let (templates, next_page_token) =
            page.of(found.into_iter().flatten().collect(), |it| (it.created_at, &it.name))?;
        Ok(ListTemplatesResponse { templates, next_page_token })
    }

    pub(super) async fn tag_build(
        &self,
        caller: &Caller,
        target: &str,
        tags: &[String],
    ) -> Result<Build> {
        limits::tags(tags)?;
        let (name, tag) = name_and_tag(target);
        self.edit_own(caller, name, |draft| {
            let ready = draft.template.build(tag).filter(|it| it.state() == BuildState::Ready);
            let build = ready.cloned().ok_or_else(|| tag_not_found(name, tag))?;
            draft.tag(tags, &build.id);
            Ok(build)
        })
        .await
    }

    pub(super) async fn remove_tags(
        &self,
        caller: &Caller,
        name: &str,
        tags: &[String],
    ) -> Result<Template> {
        limits::tags(tags)?;
        self.edit_own(caller, name, |draft| {
            draft.template.tags.retain(|tag, _| !tags.contains(tag));
            reachable(&draft.template)
        })
        .await
    }

    pub(super) async fn set_shared(
        &self,
        caller: &Caller,
        name: &str,
        shared: bool,
    ) -> Result<Template> {
        if shared {
            caller.must_be_admin("share a template")?;
        }
        self.edit_own(caller, name, |draft| {
            draft.template.shared = shared;
            reachable(&draft.template)
        })
        .await
    }

    pub(super) async fn delete_template(&self, caller: &Caller, name: &str) -> Result<()> {
        let deleted = self.edit_own(caller, name, |draft| {
            draft.delete();
            Ok(draft.runners.clone())
        });
        for (id, runner) in deleted.await? {
            // A build that cannot be told finds out when it ends.
            drop(self.stop_work(&runner.gateway_id, &id, "its template was deleted").await);
        }
        Ok(())
    }

    async fn edit_own<T>(
        &self,
        caller: &Caller,
        name: &str,
        change: impl Fn(&mut Draft) -> Result<T>,
    ) -> Result<T> {
        self.template(&caller.tenant, name).await?;
        self.edit_template(&caller.tenant, name, |draft| {
            if !draft.exists() {
                return Err(Reason::Forbidden.error(format!("{name} belongs to another tenant")));
            }
            caller.may_change(&draft.template)?;
            change(draft)
        })
        .await
    }
}

impl Caller {
    pub(crate) fn may_change(&self, template: &Template) -> Result<()> {
        if template.shared { self.must_be_admin("change a shared template") } else { Ok(()) }
    }
}

/// Other tenants find a shared template by its name, which is its default tag.
fn reachable(template: &Template) -> Result<Template> {
    if template.shared && !template.tags.contains_key(DEFAULT_TAG) {
        let message = format!("a shared template needs the tag `{DEFAULT_TAG}`");
        return Err(Reason::InvalidArgument.error(message));
    }
    Ok(template.clone())
}

async fn visible(view: &View, tenant: &str, name: &str) -> Result<Option<Template>> {
    let own = Draft::read(view, tenant, name).await?;
    if own.exists() {
        return Ok(Some(own.template));
    }
    let Some(shared) = view.get(&keys::name(None, name)).await? else { return Ok(None) };
    let Some(holder) = view.get(&keys::snapshot(&shared.value.snapshot_id)).await? else {
        return Ok(None);
    };
    let mut template = Draft::read(view, &holder.value.tenant, name).await?.template;
    let Template { tags, builds, .. } = &mut template;
    builds.retain(|build| tags.values().any(|tag| tag.build_id == build.id));
    Ok(template.shared.then_some(template))
}
